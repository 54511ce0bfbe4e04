"""The workloads on PyTorch RPC over TCP. A resident tensor is an RRef that the worker owns."""

import os

import torch
from torch.distributed import rpc

import harness
from inputs import FIRST, SECOND, product_element, ramp


def join(name, rank, address):
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Left to choose, TensorPipe would use shared memory between processes of one machine.
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://{address}", _transports=["uv"], _channels=["basic"])
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def serve(address):
    join("worker", 0, address)


def connect(address):
    join("caller", 1, address)


# These four run on the worker.


def hold(tensor):
    return tensor


def add(left, right):
    return left.local_value() + right.local_value()


def multiply(left, right):
    return left.local_value() @ right.local_value()


def element(matrix, position):
    # A view would be sent with the whole of its storage.
    return matrix.local_value()[position].clone()


def keep(function, *operands):
    """Calls the worker without waiting, and leaves the result there."""
    return rpc.remote("worker", function, operands)


def fetch(function, *operands):
    """Calls the worker and reads the result, in one round trip."""
    return rpc.rpc_sync("worker", function, operands).numpy()


def upload(array):
    return keep(hold, torch.from_numpy(array))


def roundtrip(_sizes):
    left, right = upload(FIRST), upload(SECOND)
    return lambda: fetch(add, left, right), harness.equals(FIRST + SECOND)


def chain(sizes):
    start, step = upload(FIRST), upload(SECOND)

    def run():
        total = start
        for _ in range(sizes["ops"]):
            total = keep(add, total, step)
        return total.to_here().numpy()

    return run, harness.equals(FIRST + sizes["ops"] * SECOND)


def matmul(sizes):
    *factors, position, expected = product_element(sizes["size"])
    left, right = map(upload, factors)
    return lambda: fetch(element, keep(multiply, left, right), position), harness.equals(expected)


def transfer(sizes):
    data = ramp(sizes["bytes"])

    def run():
        # No two uploads are alike, so a kept copy cannot pass the check.
        data[0] += 1
        return upload(data).to_here().numpy()

    return run, harness.equals(data)


IMPLEMENTATIONS = {"roundtrip": roundtrip, "chain": chain, "matmul": matmul, "transfer": transfer}

if __name__ == "__main__":
    harness.main(serve, connect, IMPLEMENTATIONS, {"PyTorch": torch.__version__})
