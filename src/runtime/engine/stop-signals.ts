/**
 * systemd signals every process of a service, and the server still needs its engines while it drains. An engine imports
 * this first, so that it runs before the runtime is loaded.
 */
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => {});
