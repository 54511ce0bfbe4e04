/** ONNX Runtime's errors have no code, and are written for its own developers. */
import { EagerError, exhausted, invalid } from '../../protocol/errors.js';

const longestMessage = 600;

const clutter: readonly [RegExp, string][] = [
  [/^.*?Status Message: /s, ''],
  [/^(Failed to load model with error|Exception during (initialization|loading)): /, ''],
  [/^This is an invalid model\. (Type Error: |In Node, .*?, Error )?/s, ''],
  [/Node ?\([^)]*\) (Op \([^)]*\) )?|\(op_type:[^)]*\): /g, ''],
  [/\[(ShapeInferenceError|TypeInferenceError)\] |\[ONNXRuntimeError\] : \d+ : \w+ : /g, ''],
  // A source location, then a C++ signature with any template arguments, or else a bare function name.
  [
    /\S+\.(?:cc|cpp|hpp|h):\d+ (?:[^\n]*?::[^(\n]*(?<list>\((?:[^()]|\([^()]*\))*\))(?:::<lambda\S*>| const)*(?: \[with [^\]]*\])? |\S+ )?/g,
    '',
  ],
  // The failed C++ condition says little once there is a sentence after it.
  [/^.* was false\. (?=\S)/s, ''],
  [/^(.*) was false\.\s*$/s, 'The inputs or attributes do not meet the condition $1.'],
  [/(?:\/[\w.+-]+){2,}|\b(?:onnxruntime|onnx|std|gsl)::/g, ''],
  [/\{([-\d, ]*)\}/g, '[$1]'],
  [/^Tensor type mismatch.*/s, 'There is no kernel for these dtypes with these attributes'],
  [/N11onnxruntime\w+|(?<=schema\()::/g, ''],
  [/ If you need support .*/s, ''],
  [/\s+/g, ' '],
];

const missingKernel =
  /Could not find an implementation|NOT_IMPLEMENTED|not (yet )?implemented|not supported|Tensor type mismatch|not a registered|No Op registered/i;
const nodeName = /Name:'(?<name>.*?)' Status Message|Node ?\((?<loading>[^)]+)\) Op |node with name '(?<missing>.*?)'/s;

/** The error's subject is the node that failed, where ONNX Runtime says which. */
export function translateError(error: unknown): EagerError {
  const raw = (error instanceof Error ? error.message : String(error)).slice(0, 8 * longestMessage);
  const { code, message, reason } = classify(raw);
  return new EagerError(code, message, { reason, subject: nodeName.exec(raw)?.slice(1).find(Boolean) });
}

function classify(raw: string): EagerError {
  if (/bad_alloc|Failed to allocate|allocation failed|Integer overflow|size overflow|length_error/i.test(raw)) {
    return exhausted('The result is too large to allocate.');
  }
  if (raw.includes('fallback to CPU EP has been explicitly disabled')) {
    return new EagerError('UNIMPLEMENTED', 'The GPU has no kernel for these inputs.', { reason: 'KERNEL_MISSING' });
  }
  const cleaned = clutter.reduce((text, [pattern, replacement]) => text.replace(pattern, replacement), raw).trim();
  const sentence = cleaned === '' ? 'ONNX Runtime refused these inputs' : cleaned.slice(0, longestMessage);
  const message = /[.!?]$/.test(sentence) ? sentence : `${sentence}.`;
  return missingKernel.test(raw)
    ? new EagerError('UNIMPLEMENTED', message, { reason: 'KERNEL_MISSING' })
    : invalid(message);
}
