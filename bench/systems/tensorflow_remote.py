"""The workloads on TensorFlow's remote eager mode, with its default settings."""

import tensorflow as tf

import harness
from inputs import FIRST, SECOND, network, product_element, ramp

REMOTE = "/job:worker/replica:0/task:0/device:CPU:0"


def serve(address):
    return tf.distribute.Server(tf.train.ClusterSpec({"worker": [address]}), job_name="worker", task_index=0)


def connect(address):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": [address]}))
    # Entered once and for good, so that no run pays for it.
    tf.device(REMOTE).__enter__()


def read(tensor):
    if tensor.backing_device != REMOTE:
        raise AssertionError(f"A result is on {tensor.backing_device}, not on the worker.")
    return tensor.numpy()


def roundtrip(_sizes):
    left, right = tf.constant(FIRST), tf.constant(SECOND)
    return lambda: read(tf.add(left, right)), harness.equals(FIRST + SECOND)


def chain(sizes):
    start, increment = tf.constant(FIRST), tf.constant(SECOND)

    def run():
        total = start
        for _ in range(sizes["ops"]):
            total = tf.add(total, increment)
        return read(total)

    return run, harness.equals(FIRST + sizes["ops"] * SECOND)


def matmul(sizes):
    *operands, expected = product_element(sizes["size"])
    left, right, position = map(tf.constant, operands)
    return lambda: read(tf.gather_nd(tf.matmul(left, right), position)), harness.equals(expected)


def transfer(sizes):
    data = ramp(sizes["bytes"])

    def run():
        # No two uploads are alike, so a kept copy cannot pass the check.
        data[0] += 1
        return read(tf.constant(data))

    return run, harness.equals(data)


def step(sizes, prepare=lambda function: function):
    *batch, initial = network(sizes)
    images, labels = map(tf.constant, batch)
    rate = tf.constant(sizes["learningRate"])
    variables = [tf.Variable(value) for value in initial]
    if any(variable.device != REMOTE for variable in variables):
        raise AssertionError("A variable is not on the worker.")
    first_weights, first_bias, second_weights, second_bias = variables

    @prepare
    def train(images, labels):
        with tf.GradientTape() as tape:
            hidden = tf.nn.relu(tf.nn.bias_add(tf.matmul(images, first_weights), first_bias))
            logits = tf.nn.bias_add(tf.matmul(hidden, second_weights), second_bias)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        for variable, gradient in zip(variables, tape.gradient(loss, variables)):
            # One op for each variable, which is the fewest that TensorFlow can do it in.
            tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=gradient)
        return loss

    return lambda: read(train(images, labels)), harness.loss_checker(sizes)


def traced(sizes):
    return step(sizes, tf.function)


IMPLEMENTATIONS = {each.__name__: each for each in (roundtrip, chain, matmul, transfer, step, traced)}

if __name__ == "__main__":
    harness.main(serve, connect, IMPLEMENTATIONS, {"TensorFlow": tf.__version__})
