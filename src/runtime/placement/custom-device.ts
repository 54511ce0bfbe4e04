/** Hosts a plugin's device: gives it views of tensors, checks what it gives back, and contains its failures. */
import { randomUUID } from 'node:crypto';
import type { Logger } from 'pino';
import type * as plugin from '../../plugin/index.js';
import { EagerError, exhausted, invalid, quote } from '../../protocol/errors.js';
import { maximumCustomDevices } from '../../protocol/limits.js';
import { elementsOf } from '../../protocol/values.js';
import type { Device, Place } from '../devices/device.js';
import type { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { isBare } from '../ops/operands.js';
import { signatureOf } from '../ops/signatures.js';
import { Step } from '../task.js';
import { Unready } from '../unready.js';
import { Composite } from './composite.js';
import type { Target } from './placement.js';

export interface Request extends Pick<plugin.Operation, 'kind' | 'name' | 'attributes'> {
  readonly inputs: readonly (Composite | null)[];
  readonly outputCount: number;
  readonly run: (target: Target, inputs: readonly (Handle | null)[]) => Handle[];
}

const deepest = 8;

export class CustomDevice implements Place {
  readonly incarnation = randomUUID();
  /** How many plain devices it stands for, and through how many custom ones. */
  readonly size: number;
  readonly depth: number;
  readonly #device: plugin.CustomDevice;

  constructor(
    readonly name: string,
    readonly type: string,
    readonly kind: string,
    readonly beneath: readonly Target[],
    create: plugin.DeviceKind,
    private readonly log: Logger,
  ) {
    const nested = beneath.filter((device) => device instanceof CustomDevice);
    this.size = nested.reduce((total, { size }) => total + size, beneath.length - nested.length);
    this.depth = 1 + Math.max(0, ...nested.map(({ depth }) => depth));
    if (this.size > maximumCustomDevices || this.depth > deepest) {
      throw exhausted(`A custom device may stand for ${maximumCustomDevices} others, nested ${deepest} deep.`);
    }
    const setup: plugin.DeviceSetup = {
      name,
      devices: Object.freeze(beneath.map((device) => device.name)),
      log: (fields, message) => log.info({ ...fields, device: name }, '%s', message),
      refuse(message) {
        throw invalid(message).within(name);
      },
    };
    this.#device = this.guarded(
      () => create(setup),
      (made) => {
        const lacking = (['copyIn', 'copyOut', 'execute'] as const).find(
          (method) => typeof made?.[method] !== 'function',
        );
        if (lacking) throw new Error(`It has no method ${lacking}.`);
        return made;
      },
    );
  }

  /** Where a caller's values land on their way in. */
  get home(): Device {
    const [first] = this.beneath as [Target];
    return first instanceof CustomDevice ? first.home : first;
  }

  copyIn(emitter: EagerEmitter, handle: Handle): Composite {
    const visit = new Visit(this, emitter);
    return this.guarded(
      () => this.#device.copyIn(visit.show(handle), visit.runtime),
      (parts) => visit.compose(parts),
      visit,
    );
  }

  copyOut(emitter: EagerEmitter, { parts }: Composite): Handle {
    const visit = new Visit(this, emitter);
    return this.guarded(() => this.#device.copyOut(parts.map(visit.show), visit.runtime), visit.handleOf, visit);
  }

  execute(emitter: EagerEmitter, { kind, name, attributes, inputs, outputCount, run }: Request): Composite[] {
    const visit = new Visit(this, emitter);
    const operation: plugin.Operation = {
      kind,
      name,
      attributes: structuredClone(attributes),
      inputs: inputs.map((input) => input && input.parts.map(visit.show)),
      run: (device, given) =>
        run(
          visit.target(device),
          given.map((tensor) => tensor && visit.handleOf(tensor)),
        ).map(visit.showNew),
    };
    const take = (outputs: readonly plugin.Parts[]): Composite[] => {
      if (outputs?.length !== outputCount) throw new Error(`It must give a list of ${outputCount} outputs.`);
      return outputs.map((parts) => visit.compose(parts));
    };
    return this.guarded(() => this.#device.execute(operation, visit.runtime), take, visit);
  }

  pack(emitter: EagerEmitter, handles: readonly Handle[]): Composite {
    if (!this.#device.pack) throw invalid(`${this.name} is of the kind ${quote(this.kind)}, which packs nothing.`);
    const visit = new Visit(this, emitter);
    return this.guarded(
      () => this.#device.pack!(handles.map(visit.show), visit.runtime),
      (parts) => visit.compose(parts),
      visit,
    );
  }

  unpack(emitter: EagerEmitter, { parts }: Composite): Handle[] {
    if (!this.#device.unpack) throw invalid(`${this.name} is of the kind ${quote(this.kind)}, which unpacks nothing.`);
    const visit = new Visit(this, emitter);
    return this.guarded(
      () => this.#device.unpack!(parts.map(visit.show), visit.runtime),
      (tensors) => tensors.map(visit.own),
      visit,
    );
  }

  close(): void {
    try {
      this.guarded(
        () => this.#device.close?.(),
        () => {},
      );
    } catch {
      // It has been logged, and there is no command to fail.
    }
  }

  /** Runs the plugin's code, and then `take` on what that gave. */
  guarded<Given, Taken>(action: () => Given, take: (given: Given) => Taken, visit?: Visit): Taken {
    try {
      const given = action();
      if (!(given instanceof Promise)) return take(given);
      given.catch(() => {});
      throw new Error('It gave a promise, and must answer at once.');
    } catch (error) {
      if (error instanceof EagerError || error instanceof Unready) throw error;
      this.log.warn({ err: error, device: this.name }, 'plugin failed');
      const [line] = (error instanceof Error ? String(error.message) : quote(error)).slice(0, 600).split('\n');
      const text = line!.replace(/(?:file:\/\/)?(?:\/[\w.+-]+){2,}/g, '…');
      throw new EagerError('INTERNAL', `The device ${this.name} failed: ${text}`, { reason: 'PLUGIN_FAILED' });
    } finally {
      visit?.end();
    }
  }
}

/** One call of a plugin's method. */
class Visit {
  readonly #handles = new Map<unknown, Handle>();
  /** Those that were made during it, and that no tensor has taken for its own yet. */
  readonly #unowned = new Set<Handle>();
  #ended = false;

  constructor(
    private readonly device: CustomDevice,
    private readonly emitter: EagerEmitter,
  ) {}

  readonly runtime: plugin.Runtime = {
    copy: (tensor, device) => this.showNew(this.emitter.on(this.target(device)).fresh(this.handleOf(tensor))),
    op: (name, inputs, { device, attrs = {}, outputs }) => {
      const there = this.emitter.on(this.target(device));
      const operands = inputs.map((input) => {
        if (input === null || isBare(input)) return input;
        const handle = this.handleOf(input);
        // The devices beneath may be custom too, and no op takes its inputs from two of those.
        return handle.place instanceof CustomDevice ? there.beside(handle, { place: there.target! }) : handle;
      });
      return there.apply(signatureOf(name), operands, attrs, outputs).map((result) => this.showNew(result!));
    },
    inspect: (tensor, look) => {
      const { task } = this.emitter.context;
      for (const handle of this.handleOf(tensor).components) {
        const step = new Step(task, handle.device, { kind: 'read' }, [handle], []);
        (task.checks ??= []).push(() =>
          this.device.guarded(
            () => look(elementsOf(step.value!)),
            () => {},
          ),
        );
      }
    },
  };

  readonly show = (handle: Handle): plugin.Tensor => {
    const { dtype, shape, place } = handle;
    const tensor = Object.freeze({ dtype, shape: shape && Object.freeze([...shape]), device: place.name });
    this.#handles.set(tensor, handle);
    return tensor;
  };

  readonly showNew = (handle: Handle): plugin.Tensor => {
    this.#unowned.add(handle);
    return this.show(handle);
  };

  readonly handleOf = (tensor: plugin.Tensor): Handle => {
    const handle = this.#handles.get(tensor);
    if (!handle) throw new Error('It used something that is no tensor, or one from an earlier call.');
    return handle;
  };

  /** Tapes tell tensors apart by their components, so no two may share one. */
  readonly own = (tensor: plugin.Tensor): Handle => {
    const handle = this.handleOf(tensor);
    return this.#unowned.delete(handle) ? handle : this.emitter.on(undefined).fresh(handle);
  };

  target(name: string): Target {
    const target = this.device.beneath.find((device) => device.name === name);
    if (!target || this.#ended) throw new Error(`It may not use the device ${quote(name)} here.`);
    return target;
  }

  compose(parts: plugin.Parts): Composite {
    if (!Array.isArray(parts) || parts.length === 0) throw new Error('It must give a list of parts for each tensor.');
    return this.emitter.context.hold(new Composite(this.device, parts.map(this.own)));
  }

  end(): void {
    this.#ended = true;
    this.#handles.clear();
  }
}
