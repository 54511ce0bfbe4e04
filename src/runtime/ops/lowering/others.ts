import { invalid, quote } from '../../../protocol/errors.js';
import type { AttributeValue } from '../graph.js';
import type { Rewrite } from './rewrite.js';

/** StringNormalizer's default is en_US.UTF-8, which most Linux images lack. C.UTF-8 has the same cases. */
const defaultLocale = process.platform === 'linux' ? 'C.UTF-8' : '';

/** The C library takes a name with a slash for a folder, and reads the locale from there. */
export function localeFor(given: AttributeValue | undefined): string {
  if (given === undefined || given === '') return defaultLocale;
  if (typeof given === 'string' && /^[\w.@-]+$/.test(given)) return given;
  throw invalid(`StringNormalizer: ${quote(given)} is not the name of a locale, such as "en_US.UTF-8".`);
}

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
  StringNormalizer: {
    applies: () => true,
    build: ({ kernel }, [text], { attributes }) => [
      kernel('StringNormalizer', [text], { ...attributes, locale: localeFor(attributes.locale) }),
    ],
  },
};
