"""Time to the first result and peak memory, in a process that has done nothing else."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import onnx2jax
from benchmarks.zoo import Case
from onnx2jax.cli.arguments import find_device
from onnx2jax.cli.tensor_files import read_inputs, write_arrays
from onnx2jax.measuring.timing import time_once


def cold_start(case: Case, device: jax.Device, precision: str) -> dict[str, float]:
    environment = os.environ | {
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # this process may hold most of a GPU already
    }
    place = f"{device.platform}:{jax.devices(device.platform).index(device)}"
    with tempfile.TemporaryDirectory() as folder:
        write_arrays(inputs := Path(folder, "inputs.npz"), case.inputs)
        command = [sys.executable, "-m", __name__, str(case.path.absolute()), str(inputs), place, precision]
        root = Path(__file__).parents[1]
        done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    if done.returncode:
        raise onnx2jax.Error(f"the fresh process ended with status {done.returncode}: {done.stderr[-200:]}")
    figures: dict[str, float] = json.loads(done.stdout)
    return figures


def peak_bytes() -> int:
    """This process's peak resident memory. On Linux it is read from /proc.

    There `getrusage` starts from the parent's peak.
    """
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return next(int(x.split()[1]) * 1024 for x in status.read_text().splitlines() if x.startswith("VmHWM"))


def _measure(path: str, inputs_path: str, precision: str) -> dict[str, float]:
    """The time to the first result, and the peak memory above that of an idle process.

    An idle process has done its imports and compiled one trivial program.
    """
    jax.jit(lambda x: x + 1)(np.zeros(1, np.float32)).block_until_ready()
    idle = peak_bytes()

    def first_result() -> object:
        model = onnx2jax.load(path, precision=precision)
        return model.run(read_inputs([inputs_path], model.inputs))

    return {"seconds": time_once(first_result), "peak_bytes": peak_bytes() - idle, "idle_bytes": idle}


if __name__ == "__main__":
    model_file, inputs_file, device_name, precision_name = sys.argv[1:]
    with jax.default_device(find_device(device_name)):
        print(json.dumps(_measure(model_file, inputs_file, precision_name)))
