"""Inference beside PyTorch on the networks that the models came from, at equal precision.

python -m benchmarks.torch_compile --device=gpu              all models and modes, at batch 1 and 64
python -m benchmarks.torch_compile minilm --modes=float32    on CPU, where PyTorch needs a C++ compiler

The ratio is to the faster of eager mode and `torch.compile`, which on a GPU uses CUDA graphs. Both sides have
their inputs on the device. The modes take the place of `--precision`.
"""

import contextlib
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch
from absl import flags

import onnx2jax
from benchmarks import harness, zoo
from benchmarks.harness import Setting
from benchmarks.torch_peer import NETWORKS, as_numpy, finish, use_setting
from benchmarks.zoo.feeds import Feeds
from benchmarks.zoo.torch_export import export
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.text import duration, table
from onnx2jax.measuring.timing import awaited, race


@dataclass(frozen=True)
class Mode:
    tolerance: float  # of the error's norm, over that of PyTorch's result in float32
    torch_dtype: torch.dtype = torch.float32
    precision: str = "highest"
    dtype: str | None = None  # the option of `load`
    half_file: bool = False  # whether the network is exported in float16, with Attention nodes


MODES = {
    "float32": Mode(1e-4),
    "tf32": Mode(5e-3, precision="high"),
    "bfloat16": Mode(5e-2, torch.bfloat16, dtype="bfloat16"),
    "half_file": Mode(1e-2, torch.float16, half_file=True),
}

_BATCHES = flags.DEFINE_multi_integer("batches", [1, 64], "Batch sizes; repeat the flag for several.", 1)
_MODES = flags.DEFINE_list("modes", list(MODES), "The precisions to compare at.")


def _batched(case: zoo.Case, batch: int) -> Feeds:
    return {key: np.resize(x, (batch, *x.shape[1:])) for key, x in case.inputs.items()}


def _half_file(case: zoo.Case) -> Path:
    folder = case.path.parent / "half"
    if not folder.exists():  # renamed last, so that an export that was cut short starts again
        (partial_folder := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        feeds = {
            key: x.astype(np.float16) if x.dtype.kind == "f" else x for key, x in _batched(case, 2).items()
        }
        network, axes = NETWORKS[case.name]().half(), {key: {0: "batch"} for key in feeds}
        with contextlib.redirect_stdout(sys.stderr):  # exporters chat
            export(network, feeds, axes, partial_folder / "model.onnx", opset=23, dynamo=True)
        partial_folder.replace(folder)
    return folder / "model.onnx"


def _run(network: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    torch.compiler.cudagraph_mark_step_begin()
    with torch.inference_mode():
        output: torch.Tensor = network(*tensors)
    finish(output.device)
    return output


def _figures(name: str, mode: Mode, batch: int, setting: Setting) -> dict[str, float]:
    case, device = zoo.fetch(name, setting.zoo), use_setting(replace(setting, precision="highest"))
    inputs, network = _batched(case, batch), NETWORKS[name]().to(device)
    tensors = [torch.from_numpy(x).to(device) for x in inputs.values()]
    want = as_numpy(_run(network, tensors))

    path = _half_file(case) if mode.half_file else case.path
    model = onnx2jax.load(path, precision=mode.precision, dtype=mode.dtype)
    ours = awaited(model, *(jax.device_put(inputs[x.name].astype(x.dtype)) for x in model.inputs))
    error = float(np.linalg.norm(np.asarray(ours(), np.float32) - want) / np.linalg.norm(want))
    if not error <= mode.tolerance:
        raise onnx2jax.Error(
            f"a wrong result: it is off by {error:.1e}, and the tolerance is {mode.tolerance:g}"
        )

    use_setting(replace(setting, precision=mode.precision))
    network = network.to(mode.torch_dtype)
    if mode != MODES["float32"]:  # the layout that matrix units want
        network = network.to(memory_format=torch.channels_last)
    tensors = [x.to(mode.torch_dtype) if x.is_floating_point() else x for x in tensors]
    torch.compiler.reset()  # all networks share one `forward`, which would reach the limit on recompiling
    peers = {"eager": network, "compiled": torch.compile(network, mode="reduce-overhead", dynamic=False)}
    times = race(
        {"onnx2jax": ours} | {key: partial(_run, x, tensors) for key, x in peers.items()}, setting.schedule
    )
    ratio = max(times["onnx2jax"].over(times[key]) for key in peers)
    return {key: x.seconds for key, x in times.items()} | {"over_pytorch": ratio, "error": error}


def compare(names: Sequence[str], setting: Setting) -> Report:
    rows, data = [["model", "mode", "batch", "onnx2jax", "eager", "torch.compile", "time ratio", "error"]], []
    for name in harness.chosen(names, NETWORKS):
        for mode in harness.chosen(_MODES.value, MODES):
            for batch in _BATCHES.value:
                with progress(f"{name} in {mode} at batch {batch}"):
                    x = _figures(name, MODES[mode], batch, setting)
                times = (duration(x[key]) for key in ("onnx2jax", "eager", "compiled"))
                rows.append([name, mode, str(batch), *times, f"{x['over_pytorch']:.2f}", f"{x['error']:.1e}"])
                data.append({"name": name, "mode": mode, "batch": batch, **x})
    ratios = [x["over_pytorch"] for x in data]
    mean = statistics.geometric_mean(ratios)
    summary = f"geometric mean {mean:.2f} of PyTorch's best time, worst {max(ratios):.2f}"
    return Report({"models": data}, [*table(rows), "", summary])


if __name__ == "__main__":
    harness.start(compare)
