import type { Rewrite } from './rewrite.js';

/** The float16 kernels load, and then refuse every reduction. */
const scatter: Rewrite = {
  applies: ({ T }) => T === 'float16',
  build: ({ kernel, cast }, [data, indices, updates], { op, attributes }) => [
    kernel(op, [cast(data, 'float32'), indices, cast(updates!, 'float32')], attributes),
  ],
};

export const otherRewrites: Readonly<Record<string, Rewrite>> = {
  ScatterElements: scatter,
  ScatterND: scatter,
  // Few combinations of its three dtypes have a kernel. ONNX casts the indices and the depth to int64 anyway.
  OneHot: {
    applies: () => true,
    build({ op, kernel, cast, constant }, [indices, depth, values], { attributes }) {
      const hot = kernel(
        'OneHot',
        [cast(indices, 'int64'), cast(depth, 'int64'), constant([0, 1], 'int64')],
        attributes,
      );
      return [op('Gather', [op('Reshape', [values!, 2]), hot])];
    },
  },
  // The kernel's default locale is en_US.UTF-8, which most Linux images lack. C.UTF-8 has the same cases.
  StringNormalizer: {
    applies: () => process.platform === 'linux',
    build: ({ kernel }, [text], { attributes }) => [
      kernel('StringNormalizer', [text], { ...attributes, locale: attributes.locale ?? 'C.UTF-8' }),
    ],
  },
};
