"""Writes a model as source, and imports that."""

import runpy
import tempfile
from pathlib import Path
from types import SimpleNamespace


def written(model):
    """The module's functions, and its `text`. Its files last as long as it does."""
    folder = tempfile.TemporaryDirectory()
    model.save(path := Path(folder.name, "net.py"))
    return SimpleNamespace(**runpy.run_path(str(path)), text=path.read_text(), path=path, folder=folder)
