"""The engines that results are compared with, and the measure of a difference."""

import importlib.util
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from onnx2jax.cli import console
from onnx2jax.cli.tensor_files import portable
from onnx2jax.core import Error
from onnx2jax.core.dtypes import Array
from onnx2jax.reader.external import ExternalData
from onnx2jax.reader.files import parse
from onnx2jax.reader.skeleton import external_tensors, holders
from onnx2jax.rewrite.target import core_count

TOLERANCE = 2e-4
_SMALLEST_SCALE = 1e-6  # below this, an output is all rounding noise
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class EngineError(Error):
    """The other engine cannot load or run the model."""


@dataclass(frozen=True)
class Engine:
    name: str
    outputs: Sequence[str]
    call: Callable[[Mapping[str, object]], Sequence[object]]  # with nothing around it, for timing

    def run(self, inputs: Mapping[str, object]) -> dict[str, object]:
        with _blaming(self.name):
            return dict(zip(self.outputs, self.call(inputs), strict=True))


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def reference_engine(path: Path, outputs: Sequence[str] | None = None) -> Engine:
    """The most literal reading of the model, among the engines that are installed and can load it."""
    if has_onnxruntime():
        try:
            return onnxruntime(path, outputs, optimize=False)
        except EngineError as error:
            console.note(console.one_line(error))
    return _evaluator(path, outputs)


def onnxruntime(
    path: Path, outputs: Sequence[str] | None = None, *, optimize: bool = True, platform: str = "cpu"
) -> Engine:
    """A session of ONNX Runtime on as many cores as JAX has. For the platform "gpu" it uses CUDA, if it can.

    Without `optimize` it is as exact as it can be, and otherwise as fast.
    """
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = core_count()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = [*(["CUDAExecutionProvider"] if platform == "gpu" else []), "CPUExecutionProvider"]
    providers = [name for name in wanted if name in ort.get_available_providers()]
    source: str | bytes = str(path)
    if not (optimize and outputs is None and path.suffix == ".onnx" and not path.is_symlink()):
        proto, folder = _with_outputs(path, outputs)
        if not optimize:
            _drop_accuracy_levels(proto)
        source = proto.SerializeToString()
        options.add_session_config_entry(_DATA_FOLDER, folder)
    with _blaming("ONNX Runtime"):
        session = ort.InferenceSession(source, options, providers=providers)
    name = f"ONNX Runtime ({session.get_providers()[0].removesuffix('ExecutionProvider')})"
    return Engine(name, [y.name for y in session.get_outputs()], lambda inputs: session.run(None, inputs))


def _evaluator(path: Path, outputs: Sequence[str] | None) -> Engine:
    from onnx.reference import ReferenceEvaluator  # slow to import

    name, (proto, folder) = "the onnx reference evaluator", _with_outputs(path, outputs)
    with _blaming(name):
        onnx.load_external_data_for_model(proto, folder)
        evaluator = ReferenceEvaluator(proto)
    return Engine(name, evaluator.output_names, lambda inputs: list(evaluator.run(None, dict(inputs))))


def _with_outputs(path: Path, outputs: Sequence[str] | None) -> tuple[onnx.ModelProto, str]:
    """The model's proto with `outputs` in place of its own, and the folder of its external data."""
    proto, folders = parse(path)
    if outputs is not None:
        declared = {y.name: y for y in proto.graph.output}
        chosen = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in outputs]
        proto.graph.ClearField("output")
        proto.graph.output.extend(chosen)
    return proto, _resolve_locations(proto, folders)


def _resolve_locations(proto: onnx.ModelProto, folders: Sequence[Path]) -> str:
    """Rewrites each location of external data to a path without links, and returns their common folder.

    The other engines refuse links that leave the model's folder, as those of the Hugging Face cache do.
    """
    tensors = external_tensors(proto)
    files = list(map(ExternalData(folders).file_of, tensors))
    root = os.path.commonpath([file.parent for file in files] or folders[:1])
    for tensor, file in zip(tensors, files, strict=True):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = file.relative_to(root).as_posix()
    return root


def _drop_accuracy_levels(proto: onnx.ModelProto) -> None:
    """Removes MatMulNBits's `accuracy_level`, which lets ONNX Runtime round its input to as few as 8 bits."""
    for node in (node for holder in holders(proto) for node in holder.nodes):
        if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits"):
            for attribute in [a for a in node.attribute if a.name == "accuracy_level"]:
                node.attribute.remove(attribute)


@contextmanager
def _blaming(engine: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # their errors have no other common base
        raise EngineError(f"{engine} fails on this model: {error}") from None


def difference(got: object, want: object) -> float:
    """For floats, max|got - want| / max|want|. It is infinite wherever no tolerance could excuse it."""
    if isinstance(got, Mapping) and isinstance(want, Mapping):
        is_alike = got.keys() == want.keys()
        return max((difference(got[key], want[key]) for key in want), default=0.0) if is_alike else math.inf
    if isinstance(got, list) and isinstance(want, list):
        return max(map(difference, got, want), default=0.0) if len(got) == len(want) else math.inf
    if any(x is None or isinstance(x, Mapping | list) for x in (got, want)):
        return 0.0 if got is want else math.inf
    return _array_difference(portable(np.asarray(got)), portable(np.asarray(want)))


def _array_difference(got: Array, want: Array) -> float:
    if got.shape != want.shape or (got.dtype.kind in "fc") != (want.dtype.kind in "fc"):
        return math.inf
    if want.dtype.kind not in "fc":
        return 0.0 if np.array_equal(got, want) else math.inf
    finite = np.isfinite(want)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    exact = want[finite].astype(np.result_type(want, np.float64))
    return float(np.abs(got[finite] - exact).max(initial=0) / np.abs(exact).max(initial=_SMALLEST_SCALE))
