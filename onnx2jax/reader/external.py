"""The files of external data beside a model. Nothing is read from anywhere else."""

import mmap
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto

from onnx2jax.core import InvalidModelError
from onnx2jax.core.dtypes import Array

LFS_POINTER = b"version https://git-lfs"
# Each mapping holds a file descriptor, and a process may have as few as 256. Further files are read.
MAX_MAPPED_FILES = 64


class ExternalData:
    """Reads a model's external tensors, whose locations are relative to one of `folders`.

    A model that came as bytes has no folder, and so can have no external data.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [folder.resolve() for folder in folders]
        self._files: dict[str, Path] = {}
        self._mappings: dict[Path, mmap.mmap] = {}

    def file_of(self, tensor: TensorProto) -> Path:
        """The file that holds the tensor's data, with all links resolved."""
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        if location not in self._files:
            self._files[location] = self._locate(location, tensor.name)
        return self._files[location]

    def bytes_of(self, tensor: TensorProto, count: int) -> Array:
        """The tensor's `count` bytes. They are memory-mapped, and so read only when copied to a device."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
        file = self.file_of(tensor)
        if offset < 0 or int(entries.get("length") or 0) not in (0, count):
            raise InvalidModelError(f'tensor "{tensor.name}" has a wrong offset or length in "{location}"')
        if offset + count > (size := file.stat().st_size):
            raise InvalidModelError(
                f'"{location}" is cut short: tensor "{tensor.name}" ends at byte {offset + count:,}, '
                f"but the file has {size:,}. Download it again"
            )
        if count < mmap.PAGESIZE or (mapping := self._mapping(file)) is None:
            return np.fromfile(file, np.uint8, count, offset=offset)
        data = np.frombuffer(mapping, np.uint8, count, offset)
        if hasattr(mmap, "MADV_DONTNEED"):  # or the whole file would be resident beside its copy
            lead = offset % mmap.PAGESIZE
            weakref.finalize(data, mapping.madvise, mmap.MADV_DONTNEED, offset - lead, lead + count)
        return data

    def _mapping(self, file: Path) -> mmap.mmap | None:
        if file not in self._mappings and len(self._mappings) < MAX_MAPPED_FILES:
            with file.open("rb") as opened:
                self._mappings[file] = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
        return self._mappings.get(file)

    def _locate(self, location: str, name: str) -> Path:
        """Finds a data file. It must lie in the model's folders, or in the Hugging Face cache's blobs."""
        subject = f'tensor "{name}" is stored in "{location}"'
        if not (folders := self._folders):
            raise InvalidModelError(f"{subject}, but this source has no folder. Load the model by its path")
        escapes = InvalidModelError(f"{subject}, outside the model's folder. Put it beside the model")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise escapes
        for folder in folders:
            if (folder / location).is_file():
                file = (folder / location).resolve()
                if not any(file.is_relative_to(allowed) for allowed in (*folders, *_blob_stores(folder))):
                    raise escapes
                with file.open("rb") as opened:
                    if opened.read(len(LFS_POINTER)) == LFS_POINTER:
                        raise InvalidModelError(f"{subject}, which is a Git LFS pointer. Run `git lfs pull`")
                return file
        raise InvalidModelError(f'{subject}, which is missing from "{folders[0]}". Copy or download it too')


def _blob_stores(folder: Path) -> list[Path]:
    """Where a snapshot's links lead in the Hugging Face cache: its repository's blobs, and those shared.

    They are not resolved, or a link named "blobs" would open up any folder.
    """
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return [owner / "blobs" for repository in repositories for owner in (repository, repository.parent)]
