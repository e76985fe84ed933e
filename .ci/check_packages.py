"""check_packages.py DIST SITE: checks the sdist and the wheel in DIST, and runs the copy in SITE."""

import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np

import onnx2jax
from onnx2jax.lowering.kernels import host

ROOT = Path(__file__).resolve().parents[1]


def check_wheel(path: Path) -> None:
    """The wheel must hold one top-level package, with every source file and nothing else."""
    with zipfile.ZipFile(path) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = {"onnx2jax/py.typed"}
    for folder, prefix in (("onnx2jax", ""), ("lowering", "onnx2jax/")):
        sources |= {prefix + file.relative_to(ROOT).as_posix() for file in (ROOT / folder).rglob("*.py")}
    assert held == sources, f"the wheel lacks {sources - held} and should not hold {held - sources}"


def check_sdist(path: Path) -> None:
    with tarfile.open(path) as sdist:
        (listing,) = (name for name in sdist.getnames() if name.endswith("top_level.txt"))
        packages = sdist.extractfile(listing).read().decode().split()
    assert packages == ["onnx2jax"], f"the sdist installs {packages}"


def check_installed(site: Path) -> None:
    probabilities = onnx2jax.load(ROOT / "examples/shapes.onnx")(np.zeros((1, 1, 32, 48), np.float32))
    np.testing.assert_allclose(probabilities.sum(axis=1), np.ones((1, 32, 48)), rtol=1e-5)
    if host.processor(1):
        assert "llvmlite" in sys.modules, "the model ran without kernels"
    for name, module in sys.modules.items():
        if name.partition(".")[0] == "onnx2jax":
            assert Path(module.__file__).is_relative_to(site), f"{name} came from {module.__file__}"


if __name__ == "__main__":
    dist, site = (Path(argument).absolute() for argument in sys.argv[1:])
    check_wheel(*dist.glob("*.whl"))
    check_sdist(*dist.glob("*.tar.gz"))
    check_installed(site)
    print("The sdist and the wheel hold one package, and the installed wheel runs a model.")
