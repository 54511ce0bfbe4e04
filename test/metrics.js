/** Resolves to `/metrics` as an object, whose keys are like `sessions{tenant=default}`. */
export async function metricsOf(server) {
  const { status, body } = await server.call('GET', '/metrics');
  if (status !== 200) throw new Error(`/metrics answers ${status}.`);
  const samples = [...String(body).matchAll(/^(?:eagerd_)?(\w\S*) (\S+)$/gm)];
  return Object.fromEntries(samples.map(([, series, value]) => [series.replaceAll('"', ''), Number(value)]));
}

/** The sum of the series that have this name, and perhaps these first labels. */
export async function totalOf(server, start) {
  const matching = Object.entries(await metricsOf(server)).filter(([series]) => series.startsWith(start));
  return matching.reduce((total, [, value]) => total + value, 0);
}
