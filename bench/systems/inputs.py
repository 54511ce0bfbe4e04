"""The Python peers' inputs, which are the same values as in eagerd.js."""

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
