import type { MessageWriter } from '../engine/pipe.js';
import type { Request, Runs } from '../engine/wire.js';
import type { DeviceStep } from './device.js';

/** Packs ops into `Runs`. Their numbers are filled in as they leave, since until then their outputs may be released. */
export class RunWriter {
  #open: { request: Runs; graphs: number[]; steps: DeviceStep[] }[] = [];

  constructor(private readonly requests: MessageWriter<Request>) {}

  add(id: number, lane: number, graph: number, step: DeviceStep): void {
    const last = this.#open.at(-1);
    if (last && last.request === this.requests.last && last.request.lane === lane) {
      last.graphs.push(graph);
      last.steps.push(step);
      return;
    }
    const request: Runs = { kind: 'runs', id, lane, numbers: [] };
    this.#open.push({ request, graphs: [graph], steps: [step] });
    this.requests.add(request);
  }

  finish(): void {
    for (const { request, graphs, steps } of this.#open) {
      const { numbers } = request;
      steps.forEach(({ inputs, outputs }, position) => {
        numbers.push(graphs[position]!, inputs.length, outputs.length);
        for (const { id } of inputs) numbers.push(id);
        for (const { id } of outputs) numbers.push(id);
        for (const { usesLeft } of outputs) numbers.push(usesLeft);
      });
    }
    this.#open = [];
  }
}
