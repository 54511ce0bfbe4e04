// Sessions and tensors work with `using`, whatever libraries an application compiles with.
/// <reference lib="esnext.disposable" preserve="true" />
export type { Progress } from '../protocol/commands.js';
export type { Dtype } from '../protocol/dtypes.js';
export { EagerError, type ErrorCode, type Reason } from '../protocol/errors.js';
export type { ProfileResult } from '../protocol/profile.js';
export type { HostTensor, Shape } from '../protocol/tensor.js';
export type { LoadOptions, Named, ProgressOptions, StoredTensor } from './checkpoint-methods.js';
export { GraphFunction, type Signature } from './function.js';
export type { CutOptions, ImportOptions, LoopOptions, ScanOptions } from './function-methods.js';
export type { Operators, Placement } from './generated/operators.js';
export { grad, valueAndGrad } from './grad.js';
export { jit, type JitOptions, type Jitted } from './jit.js';
export type { WaitOptions } from './lane.js';
export type { Layout } from './layout.js';
export type { Operand, TensorData } from './operands.js';
export type { AdamOptions, Optimizer, SgdOptions } from './optimizer.js';
export { Queue } from './queue.js';
export type { DequeueOptions, QueueOptions, Route } from './queue-methods.js';
export type { Scope, TapeScope, TensorOptions, VariableOptions } from './scope.js';
export { connect, type ConnectOptions, type DeviceOptions, type Session } from './session.js';
export type { TapeOptions } from './tape.js';
export { Tensor, type Element, type Nested } from './tensor.js';
export type { Like, Tree } from './trees.js';
export { Variable, type AssignOptions } from './variable.js';
