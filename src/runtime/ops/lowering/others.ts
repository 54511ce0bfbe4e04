import type { Rewrite } from './rewrite.js';

export const otherRewrites: Readonly<Record<string, Rewrite>> = {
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
