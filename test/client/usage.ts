import { connect, type Tensor } from 'eagerd/client';

await using session = await connect();
const { tensor, matMul, topK, concat, cast, layerNormalization } = session;
using x = tensor([[1, 2]]);

export const product: Tensor = matMul(x, [[1], [2]]);
export const pair: [Tensor, Tensor] = topK(x, 1, { largest: false });
export const triple: [Tensor, Tensor, Tensor] = layerNormalization(x, [1, 1], { outputs: 3 });
export const scoped: Promise<Tensor> = session.scope(async ({ relu }) => relu(await x.read()));

// @ts-expect-error An input is missing.
matMul(x);
// @ts-expect-error The attribute is misspelt.
topK(x, 1, { larget: false });
// @ts-expect-error The axis is required.
concat([x, x]);
// @ts-expect-error This is no dtype.
cast(x, { to: 'float' });
