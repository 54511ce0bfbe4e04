"""The NumPy side of numpy.integration.js.

write FOLDER: saves each case as FOLDER/NAME.npy, and prints what the server should read from it.
load FOLDER:  loads each FOLDER/NAME.npy, and prints what it holds.
"""

import base64
import json
import sys
from pathlib import Path

import numpy

NUMBERS = "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
WORDS = ["", "plain", "naïve", "日本語", "😀 wide", "inner\0nul"]


def extremes(dtype):
    if dtype.startswith("float"):
        limits = numpy.finfo(dtype)
        return [limits.min, limits.max, limits.smallest_subnormal, -0.0, numpy.nan, numpy.inf, -numpy.inf]
    limits = numpy.iinfo(dtype)
    return [limits.min, limits.max, limits.max - 1]


def blocks():
    """No two axes have the same size, so that any mix-up of the order shows."""
    for dtype in NUMBERS:
        values = numpy.arange(24).astype(dtype)
        values[: len(extremes(dtype))] = extremes(dtype)
        yield dtype, values.reshape(2, 3, 4)
    yield "bool", (numpy.arange(24) % 5 == 1).reshape(2, 3, 4)
    yield "str", numpy.array(WORDS).reshape(2, 3)
    yield "bytes", numpy.array([word.encode() for word in WORDS]).reshape(2, 3)


def cases():
    for name, block in blocks():
        big_endian = block.astype(block.dtype.newbyteorder(">"))
        for version in (1, 2, 3):
            yield f"{name}-version-{version}", block, version
        yield f"{name}-fortran", numpy.asfortranarray(block), 1
        yield f"{name}-big-endian", big_endian, 1
        yield f"{name}-big-endian-fortran", numpy.asfortranarray(big_endian), 1
        yield f"{name}-vector", block.ravel(), 1
        yield f"{name}-0-d", block.ravel()[1:2].reshape(()), 1
        yield f"{name}-empty", block[:, :0], 1
    yield "str-all-blank", numpy.array(["", ""]), 1
    yield "float32-large", numpy.random.default_rng(0).random((700, 900), "float32").T, 1


def refused():
    yield "complex", numpy.array([1j])
    yield "datetime", numpy.array(["2020-01-01"], "datetime64[D]")
    yield "structured", numpy.zeros(2, [("x", "float32"), ("y", "int8")])
    yield "pickled", numpy.array([{}], object)
    yield "bytes-that-are-not-text", numpy.array([b"\xff\xfe"])


def as_tensor(array):
    """The API's JSON form. Numbers go as bytes, so that comparing them is exact."""
    if array.dtype.kind in "US":
        words = [word if isinstance(word, str) else word.decode() for word in array.ravel().tolist()]
        return {"dtype": "string", "shape": array.shape, "data": words}
    little_endian = array.astype(array.dtype.newbyteorder("<")).tobytes("C")
    return {"dtype": array.dtype.name, "shape": array.shape, "base64": base64.b64encode(little_endian).decode()}


def write(folder):
    tensors = {}
    for name, array, version in cases():
        with open(folder / f"{name}.npy", "wb") as file:
            numpy.lib.format.write_array(file, array, (version, 0))
        tensors[name] = as_tensor(array)
    for name, array in refused():
        numpy.save(folder / name, array)
    return {"tensors": tensors, "refused": [name for name, _ in refused()]}


def load(folder):
    return {path.stem: as_tensor(numpy.load(path)) for path in folder.glob("*.npy")}


json.dump({"write": write, "load": load}[sys.argv[1]](Path(sys.argv[2])), sys.stdout)
