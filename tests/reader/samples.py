"""A small model with one weight, to be stored and spoiled in various ways."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

import onnx2jax

TABLE = np.arange(4800, dtype=np.float32).reshape(1200, 4)
IDS = np.array([0, 1199, 7])


def parsed(text, opset=21, ir_version=10):
    imports = f'"" : {opset}, "acme" : 1, "com.microsoft" : 1'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")


def function(text):
    return f'<domain: "acme", opset_import: ["" : 21, "acme" : 1]> {text}'


def lookup(body="rows = Gather(table, ids) y = Relu(rows)", **options):
    model = parsed(f"g (int64[n] ids) => (float[n, 4] y) {{ {body} }}", **options)
    model.graph.initializer.append(numpy_helper.from_array(TABLE, "table"))
    return model


def assert_looks_up(source):
    np.testing.assert_array_equal(onnx2jax.load(source)(IDS), TABLE[IDS])


def in_hub_cache(path, hub, shared):
    """Moves a model and its one data file into a Hugging Face cache. The `shared` ones are two links away."""
    snapshot, blobs = hub / "models--a--b/snapshots/main/onnx", hub / "models--a--b/blobs"
    for file, digest in zip(sorted(path.parent.iterdir()), ["1a2b", "3c4d"], strict=True):
        store = hub / "blobs" / digest[:2] if file.name in shared else blobs
        for folder in (snapshot, blobs, store):
            folder.mkdir(parents=True, exist_ok=True)
        file.rename(store / digest)
        if store != blobs:
            (blobs / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        (snapshot / file.name).symlink_to(f"../../../blobs/{digest}")
    return snapshot / path.name
