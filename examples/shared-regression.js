/**
 * Online learning: several callers update one logistic regression at once, each from its own stream of events. A step
 * is one request, and no caller holds a session. It needs only `fetch`.
 *
 *     node examples/shared-regression.js [URL]
 *
 * The URL is by default EAGERD_URL or http://127.0.0.1:8080. EAGERD_TOKEN holds the server's token, if it has one.
 */
const url = (process.argv[2] ?? (process.env.EAGERD_URL || 'http://127.0.0.1:8080')).replace(/\/+$/, '');

const callers = 8;
const stepsPerCaller = 50;
const eventsPerStep = 16;
const freshEvents = 2000;
const width = 20;

/** Shared names are seen by every caller of the server, so each run has its own. */
const model = `regression-${crypto.randomUUID()}`;
const optimizerState = 'adam.';

/** Stands in for traffic. An event's label follows from a linear rule, which the model has to find, and some noise. */
function eventStream(seed) {
  let state = seed;
  const random = () => {
    state = (Math.imul(state, 1_664_525) + 1_013_904_223) >>> 0;
    return state / 2 ** 31 - 1;
  };
  const labelOf = (event) => {
    const score = event.reduce((total, value, column) => total + value * Math.cos(column), 0.5);
    return score + random() / 4 > 0 ? 1 : 0;
  };
  return (count) => {
    const features = Array.from({ length: count }, () => Array.from({ length: width }, random));
    return { features, labels: features.map(labelOf) };
  };
}

const op = (name, inputs, output, fields) => ({ type: 'op', op: name, inputs, outputs: [output], ...fields });

/** With no `value` this only attaches, so a model that has been lost is an error and never a silent fresh start. */
const variable = (name, value) => ({ type: 'variable.create', name, shared: `${model}.${name}`, value });

const predict = (features, fields) => [
  op('MatMul', [features, 'weights'], 'products'),
  op('Add', ['products', 'bias'], 'logits', fields),
];

/** Other callers may step between this one's gradient and its update. The update is atomic, so theirs are kept. */
function learn({ features, labels }) {
  const [variables, gradients] = [
    ['weights', 'bias'],
    ['weightsGradient', 'biasGradient'],
  ];
  return run([
    variable('weights'),
    variable('bias'),
    { type: 'tape.start', name: 'tape' },
    ...predict(features),
    // The cross-entropy is softplus(logit) - label * logit, which no logit can overflow.
    op('Softplus', ['logits'], 'softened'),
    op('Mul', ['logits', labels], 'matched'),
    op('Sub', ['softened', 'matched'], 'losses'),
    op('ReduceMean', ['losses'], 'loss'),
    { type: 'tape.gradient', tape: 'tape', targets: ['loss'], sources: variables, outputs: gradients },
    { type: 'optimizer.step', kind: 'adam', variables, gradients, learningRate: 0.05, state: optimizerState },
  ]);
}

async function learnFrom(nextEvents) {
  for (let step = 0; step < stepsPerCaller; step++) await learn(nextEvents(eventsPerStep));
}

async function accuracyOn({ features, labels }) {
  const { outputs } = await run([variable('weights'), variable('bias'), ...predict(features, { fetch: true })]);
  return outputs[0].data.filter((logit, event) => Number(logit > 0) === labels[event]).length / labels.length;
}

/** Adam's state is shared as the weights are, so its count of steps covers every caller. */
async function countUpdates() {
  const { data } = await run([
    { type: 'variable.create', name: 'steps', shared: `${optimizerState}${model}.weights.step` },
    { type: 'read', name: 'steps' },
  ]);
  return data[0];
}

/** Shared variables stay until they are deleted. These are the model's and the optimiser's. */
async function deleteModel() {
  const { variables } = await request('GET', '/v1/variables');
  for (const { name } of variables) if (name.includes(model)) await request('DELETE', `/v1/variables/${name}`);
}

/** Gives the last command's result. */
async function run(commands) {
  return (await request('POST', '/v1/run', { commands })).results.at(-1);
}

async function request(method, path, body) {
  const headers = process.env.EAGERD_TOKEN ? { authorization: `Bearer ${process.env.EAGERD_TOKEN}` } : {};
  const response = await fetch(url + path, { method, headers, body: body && JSON.stringify(body) });
  const reply = await response.json();
  if (reply.error) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply;
}

await run([variable('weights', Array(width).fill(0)), variable('bias', 0)]);
try {
  const streams = Array.from({ length: callers }, (_, caller) => eventStream(caller + 1));
  // Every caller must have stopped before the model is deleted, even if one fails.
  const failure = (await Promise.allSettled(streams.map(learnFrom))).find(({ status }) => status === 'rejected');
  if (failure) throw failure.reason;
  console.log(`${callers} callers sent ${stepsPerCaller} steps each, and the model took ${await countUpdates()}.`);
  const accuracy = await accuracyOn(eventStream(0)(freshEvents));
  console.log(`Accuracy on ${freshEvents} fresh events: ${(accuracy * 100).toFixed(1)}%`);
} finally {
  await deleteModel();
}
