"""Parses whatever `load` is given, and says what a file is when it is not a model."""

import codecs
import io
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias

import onnx
import onnx.parser
from google.protobuf import message

from onnx2jax.core import InvalidModelError
from onnx2jax.reader.external import LFS_POINTER
from onnx2jax.reader.limits import MAX_NESTING, check_nesting
from onnx2jax.reader.wire import RawData, read_apart

if TYPE_CHECKING:
    import onnx_ir

Source: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | onnx.ModelProto | onnx_ir.Model"

_IMPOSTORS = {
    LFS_POINTER: "is a Git LFS pointer, not the model itself. Run `git lfs pull`",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)": (
        "is an HTML page. Download the raw file, not the page that shows it"
    ),
    rb"PK\x03\x04": "is a zip archive, such as a PyTorch checkpoint. Unpack it, or use torch.onnx.export",
    rb"\x80[\x02-\x05]": "is a pickle, such as a PyTorch checkpoint. Export it with torch.onnx.export",
    rb"(?s)....ORTM": "is in ONNX Runtime's .ort format. Load the .onnx file that it was made from",
    rb"(?s)....TFL3": "is a TensorFlow Lite model. Convert it to ONNX first",
    rb'(?s)....\x00{4}\{\s*"': "is a safetensors file, with weights but no graph. Export the model to ONNX",
    rb"GGUF": "is a GGUF file. Export the model to ONNX",
    rb"\x89HDF": "is an HDF5 file, such as a Keras model. Convert it to ONNX first",
    rb"(?s)\x93NUMPY": "is a NumPy array, not a model",
    rb"\x1f\x8b": "is compressed with gzip. Decompress it first",
}
_FORMATS = {
    rb"\x08": "protobuf",  # the field ir_version, which writers put first
    rb"\s*\{": "json",
    rb"\s*<\s*\w+\s*:": "onnxtxt",
    rb"\s*ir_version\s*:": "textproto",
}
_COMMENTS = re.compile(rb"(\s*#.*)*+")
_FIELD_TAGS = b"\x08\x12\x1a\x22\x28\x32\x3a"  # of a ModelProto's fields, up to the graph
_MAX_BYTES = 2**31  # protobuf's limit
SNIFFED_BYTES = 4096


def parse(source: Source) -> tuple[onnx.ModelProto, list[Path]]:
    """A proto that is ours to change, and the folders in which to look for its external data."""
    if isinstance(source, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(source)
        return _checked(copy, "the ModelProto"), []
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source), "the data", ""), []
    if isinstance(source, str | os.PathLike):
        path = _absolute(source)
        return _from_bytes(_read(path), f'"{os.fspath(source)}"', path.suffix), _folders_of(path)
    if "onnx_ir" in sys.modules:  # slow to import, and whoever holds one of its models has done so
        import onnx_ir

        if isinstance(source, onnx_ir.Model):
            return _checked(onnx_ir.to_proto(source), "the model"), _base_folders(source)
    if isinstance(source, io.TextIOBase):
        raise InvalidModelError('the file is open as text. Open it with mode "rb", or pass its path')
    read = getattr(source, "read", None)
    if read is None:
        raise InvalidModelError(
            f"cannot load a {type(source).__name__}: pass a path, bytes, an open file or a ModelProto"
        )
    name = getattr(source, "name", None)
    try:
        content = read()
    except (OSError, ValueError) as error:
        raise InvalidModelError(f"cannot read the open file: {error}") from None
    if not isinstance(content, bytes):
        raise InvalidModelError('the file does not give bytes. Open it with mode "rb", or pass its path')
    if isinstance(name, str) and os.path.isfile(name):
        return _from_bytes(content, f'"{name}"', Path(name).suffix), _folders_of(Path(name))
    return _from_bytes(content, "the file", ""), []


def parse_apart(source: Source) -> tuple[onnx.ModelProto, list[Path], RawData]:
    """Like `parse`, but a binary file's large weights come beside the proto, which saves two copies."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(path := _absolute(source)):
        # `parse` explains what is wrong with any file that this refuses.
        with suppress(OSError, ValueError, message.Error, InvalidModelError), path.open("rb") as file:
            if _sniffed(file.read(1)) == "protobuf" and path.stat().st_size < _MAX_BYTES:
                proto, raw = read_apart(file)
                return _checked(proto, ""), _folders_of(path), raw
    return *parse(source), {}


def _absolute(path: "str | os.PathLike[str]") -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _folders_of(path: Path) -> list[Path]:
    """The folder of a model file and, if the file is a link, the folder of its target."""
    return [path.parent, path.resolve().parent]


def _base_folders(model: "onnx_ir.Model") -> list[Path]:
    """The folder that onnx_ir has noted in each external tensor, and that the model's proto lacks."""
    import onnx_ir

    tensors: list[object] = [x.const_value for graph in model.graphs() for x in graph.initializers.values()]
    tensors += [a.value for node in model.graph.all_nodes() for a in node.attributes.values()]
    folders = sorted({Path(x.base_dir).resolve() for x in tensors if isinstance(x, onnx_ir.ExternalTensor)})
    if len(folders) > 1:
        raise InvalidModelError(
            f'the model has external data in both "{folders[0]}" and "{folders[1]}". '
            "Read it in first, with onnx_ir.external_data.load_to_model"
        )
    return folders


class MissingModelError(InvalidModelError, FileNotFoundError):
    """The model's file does not exist. It is also a FileNotFoundError, which callers of a loader expect."""


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise MissingModelError(f'"{path}" does not exist') from None
    except IsADirectoryError:
        raise InvalidModelError(f'"{path}" is a folder. Pass the .onnx file in it') from None
    except (OSError, ValueError) as error:
        raise InvalidModelError(f'cannot read "{path}": {error}') from None


def _from_bytes(content: bytes, label: str, suffix: str) -> onnx.ModelProto:
    if not content:
        raise InvalidModelError(f"{label} is empty. Download or export it again")
    try:
        return _checked(_deserialized(content, label, suffix), label)
    except InvalidModelError:
        # Only now, since a real model can begin like one of these: its producer may be "ORTModule".
        for magic, diagnosis in _IMPOSTORS.items():
            if re.match(magic, content[:256]):
                raise InvalidModelError(f"{label} {diagnosis}") from None
        raise


def _sniffed(content: bytes) -> str | None:
    """The format that the first bytes of a model show, if they show one."""
    start = _COMMENTS.sub(b"", content[:SNIFFED_BYTES], count=1)
    return next((name for magic, name in _FORMATS.items() if re.match(magic, start)), None)


def may_be_model(start: bytes, size: int) -> bool:
    """Whether a file of `size` bytes that begins with `start` could be a model, in any format."""
    return 0 < size < _MAX_BYTES and (
        start[:1] in _FIELD_TAGS or _sniffed(start.removeprefix(codecs.BOM_UTF8)) is not None
    )


def _deserialized(content: bytes, label: str, suffix: str) -> onnx.ModelProto:
    """Parses a model in the format that its content shows, or failing that, its file's suffix."""
    content, registry = content.removeprefix(codecs.BOM_UTF8), onnx.serialization.registry
    form = _sniffed(content) or registry.get_format_from_file_extension(suffix.lower()) or "protobuf"
    try:
        if form == "onnxtxt":  # the registry's reader warns that the format is experimental
            return onnx.parser.parse_model(content.decode())
        proto: onnx.ModelProto = registry.get(form).deserialize_proto(content, onnx.ModelProto())
    except Exception as error:  # each format's parser has errors of its own
        if len(content) >= _MAX_BYTES:
            raise InvalidModelError(
                f"{label} is over 2 GiB, which no ONNX file can be. If it holds a model's weights, "
                "load the .onnx file beside it"
            ) from None
        if "depth" in str(error).lower():  # the parser's own limit, which only a file past ours reaches
            check_nesting(MAX_NESTING + 1)
        detail = "" if form == "protobuf" else f" ({form}: {str(error)[:200]})"
        raise InvalidModelError(
            f"{label} is not an ONNX model, or is cut short or corrupt{detail}. Download or export it again"
        ) from None
    return proto


def _checked(proto: onnx.ModelProto, label: str) -> onnx.ModelProto:
    if not proto.HasField("graph"):
        raise InvalidModelError(f"{label} has no graph: it is empty, cut short, or not an ONNX model")
    if not proto.opset_import and proto.ir_version >= 3:
        raise InvalidModelError(f"{label} names no opset: it may be cut short. Download or export it again")
    return proto
