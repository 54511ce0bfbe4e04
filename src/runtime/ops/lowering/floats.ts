/** Float operators that have no kernel at the usual opsets, but whose definition is plain arithmetic. */
import { onnxTypeNumbers } from '../../../protocol/dtypes.js';
import type { Value } from '../graph.js';
import type { Builder, Rewrite } from './rewrite.js';

/** ONNX's float attributes are float32, whatever the dtype of the inputs. */
type Formula = (builder: Builder, x: Value, attribute: (name: string) => number) => Value;

function formula(compute: Formula): Rewrite {
  return {
    applies: ({ T }) => T === 'float64',
    build: (builder, [x], { attributes }) => [compute(builder, x, (name) => Math.fround(attributes[name] as number))],
  };
}

function hardSigmoid({ op }: Builder, x: Value, alpha: number, beta: number): Value {
  return op('Clip', [op('Add', [op('Mul', [x, alpha]), beta]), 0, 1]);
}

const halfWindow: Rewrite = {
  applies: ({ T2 }) => T2 === 'float16',
  build: ({ kernel }, [size], { op, attributes }) => [
    kernel(op, [size], { ...attributes, output_datatype: onnxTypeNumbers.float32 }),
  ],
};

export const floatRewrites: Readonly<Record<string, Rewrite>> = {
  BlackmanWindow: halfWindow,
  HammingWindow: halfWindow,
  HannWindow: halfWindow,
  HardSigmoid: formula((builder, x, attribute) => hardSigmoid(builder, x, attribute('alpha'), attribute('beta'))),
  HardSwish: formula((builder, x) => builder.op('Mul', [x, hardSigmoid(builder, x, 1 / 6, 0.5)])),
  LeakyRelu: formula(({ op }, x, attribute) => op('PRelu', [x, attribute('alpha')])),
  Mish: formula(({ op }, x) => op('Mul', [x, op('Tanh', [op('Log', [op('Add', [op('Exp', [x]), 1])])])])),
  Softsign: formula(({ op }, x) => op('Div', [x, op('Add', [op('Abs', [x]), 1])])),
  ThresholdedRelu: formula(({ op }, x, attribute) => op('Where', [op('Greater', [x, attribute('alpha')]), x, 0])),
};
