/** Kills engines, cuts sockets, and makes callers vanish or leave, each at a steady rate. */
export class Faults {
  #soak;
  #random;
  #killCount = 0;

  constructor(soak, random) {
    this.#soak = soak;
    this.#random = random;
  }

  /** Gives a function that stops them. */
  start() {
    const inflict = {
      kills: () => this.#kill(),
      cuts: () => this.#breakLink(false),
      vanishings: () => this.#breakLink(true),
      departures: () => this.#withCaller((caller) => (caller.isLeaving = true)),
    };
    const timers = Object.entries(this.#soak.plan.secondsBetween).map(([kind, seconds]) =>
      setInterval(inflict[kind], Math.ceil(seconds * 1000)),
    );
    return () => timers.forEach(clearInterval);
  }

  hasKilledSince({ name }, time) {
    return [...this.#soak.server.kills.values()].some(({ tenant, until }) => tenant === name && until >= time);
  }

  /** The first tenant is spared. No error is excused there, and its engines last long enough to show a leak. */
  #kill() {
    const { server, tenants, tally } = this.#soak;
    const { name } = this.#random.pick(tenants.slice(1));
    const engines = server.livingEngines().filter(({ tenant }) => tenant === name);
    const takesAll = ++this.#killCount % 8 === 4 || engines.length === 0;
    for (const engine of takesAll ? engines : [this.#random.pick(engines)])
      if (server.kill(engine)) tally.add('engines killed');
  }

  #breakLink(isFinal) {
    const random = this.#random;
    const { tally } = this.#soak;
    const isSilent = random.pick([false, true]);
    const fault = { direction: random.pick(['up', 'down']), share: random.pick([0, 0.5, 1]), isSilent, isFinal };
    this.#withCaller((caller) =>
      caller.link.fail(fault, () => {
        tally.add(isFinal ? 'callers that vanished' : 'sockets cut');
        if (isSilent) tally.add(isFinal ? 'silent vanishings' : 'silent cuts');
        if (isFinal) caller.vanish();
      }),
    );
  }

  /**
   * Node accepts one connection for each turn of its event loop, and a busy server's turns are long. Faults that came
   * faster than that would leave every caller waiting to be accepted, and none at work.
   */
  #withCaller(strike) {
    if (this.#soak.isCrowded) return;
    const callers = [...this.#soak.callers].filter(({ isLeaving, link }) => !isLeaving && !link.isFailing);
    if (callers.length > 0) strike(this.#random.pick(callers));
  }
}
