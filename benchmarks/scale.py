"""How loading copes with many nodes, and with more weights than one ONNX file can hold.

python -m benchmarks.scale            both
python -m benchmarks.scale weights    one of them; this one needs 5 GB of temporary disk space
"""

import gc
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

import onnx2jax
from benchmarks import harness
from benchmarks.cold_start import peak_bytes
from benchmarks.harness import Setting
from onnx2jax.cli.arguments import find_device
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.text import duration, table

_NODE_COUNTS = (5_000, 50_000)
_LAYERS, _WIDTH = 38, 4096  # 2.55 GB of float32


def _model(nodes: Sequence[NodeProto], weights: Sequence[TensorProto], width: int) -> ModelProto:
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])
        for name in (nodes[0].input[0], nodes[-1].output[0])
    )
    graph = helper.make_graph(nodes, "scale", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def long_model(count: int) -> bytes:
    """A model of `count` nodes, in residual blocks of five that have a weight and shape arithmetic."""
    nodes, weights = [], []
    for i in range(count // 5):
        weights.append(numpy_helper.from_array(np.eye(8, dtype=np.float32), f"w{i}"))
        nodes += [
            helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]),
            helper.make_node("Relu", [f"product{i}"], [f"relu{i}"]),
            helper.make_node("Shape", [f"x{i}"], [f"shape{i}"]),
            helper.make_node("Reshape", [f"relu{i}", f"shape{i}"], [f"change{i}"]),
            helper.make_node("Add", [f"x{i}", f"change{i}"], [f"x{i + 1}"]),
        ]
    return _model(nodes, weights, 8).SerializeToString()


def _load_seconds(content: bytes) -> float:
    """The processor time that `load` takes, the garbage collector's share included."""
    gc.collect()
    start = time.process_time()
    onnx2jax.load(content)
    return time.process_time() - start


def _nodes(setting: Setting) -> Report:
    onnx2jax.load(long_model(5))
    files = list(map(long_model, _NODE_COUNTS))
    rounds = [list(map(_load_seconds, files)) for _ in range(setting.schedule.rounds)]
    few, many = np.median(rounds, axis=0).tolist()
    header = ["nodes", *(f"{count:,}" for count in _NODE_COUNTS), "time ratio"]
    lines = table([header, ["load, processor time", duration(few), duration(many), f"{many / few:.1f}"]])
    return Report({"counts": _NODE_COUNTS, "seconds": [few, many], "ratio": many / few}, lines)


def write_heavy_model(path: Path, x: np.ndarray, layers: int) -> np.ndarray:
    """Writes a model with large external weights, a layer at a time, and returns NumPy's result for `x`."""
    rng, width = np.random.default_rng(0), x.shape[1]
    nodes, weights = [], []
    with path.with_name("weights.bin").open("wb") as file:
        for i in range(layers):
            weight = (rng.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5
            tensor = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=weight.shape)
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights.bin")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            file.write(weight.data)
            weights.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]))
            x = x @ weight
    path.write_bytes(_model(nodes, weights, width).SerializeToString())
    return x


def _life_cycle(path: Path, x: np.ndarray, want: np.ndarray, place: str) -> dict[str, dict[str, float]]:
    """For each step, its time and the peak of host memory so far, above that of an idle process."""
    figures: dict[str, dict[str, float]] = {}

    def finish(step: str) -> None:
        seconds = time.perf_counter() - start - sum(x["seconds"] for x in figures.values())
        figures[step] = {"seconds": seconds, "peak_bytes": peak_bytes() - idle}

    with jax.default_device(find_device(place)):
        jax.jit(lambda x: x + 1)(x).block_until_ready()
        idle, start = peak_bytes(), time.perf_counter()
        model = onnx2jax.load(path)
        finish("load")
        harness.verified([model(x)], [want])
        finish("first result")
        model.save(saved := path.with_name("saved.onnx"))
        finish("save")
        del model
        harness.verified([onnx2jax.load(saved)(x)], [want])
        finish("reload and run")
    return figures


def _weights(setting: Setting) -> Report:
    x, size = np.random.default_rng(1).standard_normal((1, _WIDTH), np.float32), _LAYERS * _WIDTH**2 * 4
    place = f"{setting.device.platform}:{jax.devices(setting.device.platform).index(setting.device)}"
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, fresh:
        want = write_heavy_model(path := Path(folder, "model.onnx"), x, _LAYERS)
        figures = fresh.submit(_life_cycle, path, x, want, place).result()
    rows = [[step, duration(y["seconds"]), f"{y['peak_bytes'] / size:.2f}"] for step, y in figures.items()]
    header = [f"{size / 1e9:.2f} GB of weights", "time", "peak memory so far / weights"]
    return Report({"weight_bytes": size, "steps": figures}, table([header, *rows]))


MEASURES: dict[str, Callable[[Setting], Report]] = {"nodes": _nodes, "weights": _weights}


def scale(names: Sequence[str], setting: Setting) -> Report:
    reports = {}
    for name in harness.chosen(names, MEASURES):
        with progress(name):
            reports[name] = MEASURES[name](setting)
    lines = [line for report in reports.values() for line in ("", *report.lines)]
    return Report({name: report.data for name, report in reports.items()}, lines[1:])


if __name__ == "__main__":
    harness.start(scale)
