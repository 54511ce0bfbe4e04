"""The workloads on TensorFlow's remote eager mode, with its default settings."""

import tensorflow as tf

import harness
from inputs import FIRST, SECOND, product_element, ramp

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
    return lambda: read(tf.add(left, right)), FIRST + SECOND


def chain(sizes):
    start, step = tf.constant(FIRST), tf.constant(SECOND)

    def run():
        total = start
        for _ in range(sizes["ops"]):
            total = tf.add(total, step)
        return read(total)

    return run, FIRST + sizes["ops"] * SECOND


def matmul(sizes):
    *operands, expected = product_element(sizes["size"])
    left, right, position = map(tf.constant, operands)
    return lambda: read(tf.gather_nd(tf.matmul(left, right), position)), expected


def transfer(sizes):
    data = ramp(sizes["bytes"])

    def run():
        # No two uploads are alike, so a kept copy cannot pass the check.
        data[0] += 1
        return read(tf.constant(data))

    return run, data


IMPLEMENTATIONS = {"roundtrip": roundtrip, "chain": chain, "matmul": matmul, "transfer": transfer}

if __name__ == "__main__":
    harness.main(serve, connect, IMPLEMENTATIONS, {"TensorFlow": tf.__version__})
