"""What the Python peers share: their plan, and the same timing as ../timing.js."""

import json
import os
import platform
import sys
import time

import numpy as np


def main(serve, connect, implementations, versions):
    """An implementation uploads what stays resident, and returns the function to time and the array it must give."""
    role, plan = sys.argv[1], json.loads(sys.argv[2])
    if role == "worker":
        _server = serve(plan["address"])
        # The pipe closes when the benchmark ends, however it ends.
        sys.stdin.read()
    else:
        connect(plan["address"])
        rounds = {
            name: time_rounds(name, *implementations[name](sizes), plan["schedule"])
            for name, sizes in plan["workloads"].items()
            if name in implementations
        }
        print(json.dumps({"versions": {"Python": platform.python_version(), **versions}, "rounds": rounds}), flush=True)
    # An orderly exit would wait for the other process.
    os._exit(0)


def time_rounds(name, run, expected, schedule):
    def time_round(seconds):
        elapsed, runs = 0, 0
        while elapsed < seconds:
            start = time.perf_counter()
            result = run()
            elapsed += time.perf_counter() - start
            runs += 1
            if result.dtype != expected.dtype or not np.array_equal(result, expected):
                raise AssertionError(f"{name} gave {result!r}, not {expected!r}.")
        return elapsed / runs

    time_round(schedule["warmUpSeconds"])
    return [time_round(schedule["roundSeconds"]) for _ in range(schedule["rounds"])]
