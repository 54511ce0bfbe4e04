export type { Dtype } from '../protocol/dtypes.js';
export { EagerError, type ErrorCode, type Reason } from '../protocol/errors.js';
export type { HostTensor, Shape } from '../protocol/tensor.js';
export type { Operators } from './generated/operators.js';
export type { Operand, TensorData } from './operands.js';
export type { Scope, TensorOptions } from './scope.js';
export { connect, type ConnectOptions, type Session } from './session.js';
export { Tensor, type Element, type Nested } from './tensor.js';
