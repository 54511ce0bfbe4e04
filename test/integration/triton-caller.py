"""Calls a server with NVIDIA's client, as its documentation shows, and prints what it saw as JSON."""
import json
import sys

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

address, token = sys.argv[1:]
client = triton.InferenceServerClient(address, concurrency=8)
headers = {"Authorization": f"Bearer {token}"}


def inputs_of(arrays, binary=True):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    return inputs


def extremes(dtype):
    if dtype == "bool":
        return np.array([True, False, True])
    if dtype == "string":
        return np.array(["", "naïve".encode(), 'a "NaN"'], dtype=object)
    if dtype.startswith("float"):
        return np.array([np.finfo(dtype).max, -0.0, 0.1, np.nan, -np.inf], dtype=dtype)
    return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype=dtype)


def exactly(array):
    if array.dtype == object:
        return [text if isinstance(text, bytes) else text.encode() for text in array]
    return array.dtype, array.shape, array.tobytes()


def changed_by_echo(binary, **options):
    metadata = client.get_model_metadata("echo", headers=headers)
    arrays = {port["name"]: extremes(port["name"]) for port in metadata["inputs"]}
    outputs = None if binary else [triton.InferRequestedOutput(f"{name}_out", binary_data=False) for name in arrays]
    # The client writes its own headers into the dictionary that it is given.
    used = dict(headers)
    result = client.infer("echo", inputs_of(arrays, binary), outputs=outputs, headers=used, **options)
    assert client.is_model_ready("echo", headers=used)
    changed = [name for name, array in arrays.items() if exactly(result.as_numpy(f"{name}_out")) != exactly(array)]
    return {"sent": len(arrays), "changed": changed}


def double(rows, dtype=np.float32, name="double it", **options):
    return client.async_infer(name, inputs_of({"x": np.array(rows, dtype=dtype)}), **{"headers": dict(headers), **options})


def failure_of(request):
    try:
        request.get_result()
    except InferenceServerException as error:
        return {"status": error.status(), "message": error.message()}


chosen = double([[1, 2]], model_version="1", request_id="r1", outputs=[triton.InferRequestedOutput("y")]).get_result()
concurrent = [double([[row]]) for row in range(8)]
report = {
    "concurrent": [request.get_result().as_numpy("y").item() for request in concurrent],
    "health": [client.is_server_live(headers), client.is_server_ready(headers)],
    "ready": [client.is_model_ready(*model, headers=headers) for model in [["echo"], ["echo", "1"], ["echo", "2"], ["absent"]]],
    "server": client.get_server_metadata(headers=headers),
    "metadata": client.get_model_metadata("double it", "1", headers=headers),
    "configuration": client.get_model_config("double it", headers=headers),
    "index": client.get_model_repository_index(headers=headers),
    "chosen": {"id": chosen.get_response()["id"], "y": chosen.as_numpy("y").tolist()},
    "empty": double(np.zeros((0, 3))).get_result().as_numpy("y").shape,
    "large": float(double(np.ones((1024, 1024))).get_result().as_numpy("y").sum()),
    "echoes": {
        f"{'binary' if binary else 'JSON'}, {coding}": changed_by_echo(
            binary, request_compression_algorithm=coding, response_compression_algorithm=coding
        )
        for binary in (True, False)
        for coding in (None, "gzip", "deflate")
    },
    "failures": [failure_of(double([[1]], **mistake)) for mistake in ({"dtype": np.int32}, {"name": "absent"}, {"headers": {}})],
}
client.close()
print(json.dumps(report))
