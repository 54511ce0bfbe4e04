"""The Python peers' inputs, which are the same values as in eagerd.js and ../network.js."""

import numpy as np

FIRST = np.array([[1, 2], [3, 4]], np.float32)
SECOND = np.array([[10, 20], [30, 40]], np.float32)


def product_element(size):
    """Two factors, a position in their product and its value, which is exact in any order of summing."""
    left, right = ((np.arange(size * size) % period).astype(np.float32).reshape(size, size) for period in (7, 11))
    row, column = size - 1, 1
    return left, right, (row, column), np.sum(left[row] * right[:, column])


def ramp(byte_length):
    return np.arange(byte_length // np.float32().itemsize, dtype=np.float32)


def network(sizes):
    """A batch of images, its labels, and the weights and bias of each layer."""
    batch, inputs, hidden, classes = (sizes[name] for name in ("batch", "inputs", "hidden", "classes"))
    state = 1

    def random(shape, scale):
        nonlocal state
        values = np.empty(shape, np.float32)
        for index in range(values.size):
            state = (state * 1_664_525 + 1_013_904_223) % 2**32
            values.flat[index] = (state / 2**31 - 1) * scale
        return values

    images = random((batch, inputs), 1)
    parameters = [random(shape, 1 / 16) for shape in ((inputs, hidden), (hidden,), (hidden, classes), (classes,))]
    return images, np.arange(batch) % classes, parameters
