"""The layers import only what lies beneath them, and only JAX's public API."""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Besides the standard library, NumPy, and the layer itself.
MAY_IMPORT = {
    "core": {"ml_dtypes"},
    "reader": {"core", "onnx", "onnx_ir", "google"},
    "ops": {"core", "PIL", "re2"},
    "padding": {"core"},
    "expand": {"core", "ops", "padding", "reader"},
    "numerics": {"core"},
    "layers": {"core"},
    "rewrite": {"core", "numerics"},
    "lowering": {"core", "jax", "llvmlite", "ml_dtypes"},
    "runtime": {
        "core",
        "reader",
        "ops",
        "expand",
        "padding",
        "numerics",
        "rewrite",
        "layers",
        "lowering",
        "jax",
    },
    "measuring": {"core", "rewrite", "lowering", "runtime", "jax"},
    "surgery": {"core", "reader", "ops", "expand", "layers", "lowering", "runtime", "jax", "onnx", "google"},
    "source": {
        "core", "reader", "expand", "padding", "numerics", "rewrite", "layers", "lowering", "runtime",
        "surgery", "saving", "jax", "ml_dtypes",
    },
    "views": {"core", "lowering", "runtime", "measuring", "surgery", "model", "jax", "pygraphviz"},
    "generation": {"core", "reader", "expand", "padding", "lowering", "runtime", "model", "jax"},
}  # fmt: skip
UNSTABLE_JAX = re.compile(r"jaxlib\b|jax\.(experimental|extend|interpreters|lib|util)\b|jax(\.\w+)*\._(?!_)")
# These parts are public, but JAX may change them, so only a few files use them.
EXTENSIONS = {
    "deferred.py": ("jax.extend.", "jax.interpreters."),
    "division.py": ("jax.extend.core.", "jax.interpreters."),
    "faults.py": ("jax.extend.core.", "jax.experimental.checkify"),
    "inference.py": ("jax.extend.core.", "jax.interpreters."),
    "stacking.py": ("jax.extend.core.", "jax.interpreters."),
    "stored.py": ("jax.experimental.serialize_executable.",),
    "primitive.py": ("jax.extend.core.", "jax.interpreters."),
    "inputs.py": ("jax.extend.core.get_opaque_trace_state",),
}


def sources(layer):
    return sorted((ROOT / ("lowering" if layer == "lowering" else f"onnx2jax/{layer}")).rglob("*.py"))


def imports(tree):
    """Pairs of a local name and the dotted name that it stands for, wherever in the file."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def dotted_names(tree):
    """What a file imports, and the attributes that it takes of those."""
    known = dict(imports(tree))
    yield from known.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            yield f"{known.get(first, first)}.{rest}"


def test_every_layer_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("onnx2jax/*/__init__.py")} == {*MAY_IMPORT, "cli"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_it_may(layer):
    allowed = {*MAY_IMPORT[layer], *sys.stdlib_module_names, "numpy", layer}
    assert sources(layer)
    assert [
        f"{path.name} imports {name}"
        for path in sources(layer)
        for _, name in imports(ast.parse(path.read_bytes()))
        if name.removeprefix("onnx2jax.").partition(".")[0] not in allowed
    ] == []


def test_only_the_public_api_of_jax_is_used():
    assert [
        f"{path.name} uses {name}"
        for path in {*sources(""), *sources("lowering")}
        for name in dotted_names(ast.parse(path.read_bytes()))
        if UNSTABLE_JAX.match(name) and not name.startswith(EXTENSIONS.get(path.name, ()))
    ] == []


@pytest.mark.parametrize(
    "text",
    [
        "from jax._src import core",
        "import jax\njax._src.core",
        "from jax import lax as l\nl._dot",
        "import jaxlib",
    ],
)
def test_private_uses_of_jax_are_noticed(text):
    assert any(map(UNSTABLE_JAX.match, dotted_names(ast.parse(text))))
