"""The registry against every schema version that the onnx package knows."""

import inspect
import math
import runpy
import subprocess
import sys
from pathlib import Path

import onnx.defs
import pytest
from onnx import helper

import onnx2jax.ops  # noqa: F401  (registers the operators)
from onnx2jax.ops.registry import all_operators, find_operator

DOCS = Path(__file__).parents[2] / "docs"
Option = onnx.defs.OpSchema.FormalParameterOption
REQUIRED = inspect.Parameter.empty
SUPPLIED = {"output_count", "used_outputs", "function"}  # by the expansion, and by the reader for Gradient

SCHEMAS = {}
for _schema in onnx.defs.get_all_schemas_with_history():
    SCHEMAS.setdefault((_schema.domain, _schema.name), []).append(_schema)


def same_default(ours, theirs):
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(same_default, ours, theirs))
    if isinstance(theirs, bytes):
        return ours == theirs.decode().replace("foward", "forward")  # so misspelt in GRU 1
    return math.isclose(ours, theirs, rel_tol=1e-6)


def attribute_faults(schema, op):
    keywords = {p.name: p.default for p in op.signature.parameters.values() if p.kind == p.KEYWORD_ONLY}
    for name, attribute in schema.attributes.items():
        if name not in keywords:
            if name != "consumed_inputs":  # the reader drops it
                yield f"does not accept the attribute {name}"
        elif attribute.default_value.type and keywords[name] not in (REQUIRED, None, ()):
            default = helper.get_attribute_value(attribute.default_value)
            if not same_default(keywords[name], default):
                yield f"has {name}={keywords[name]!r} for the default {default!r}"
    for name, default in keywords.items():
        given = name in SUPPLIED or (name in schema.attributes and schema.attributes[name].required)
        if default is REQUIRED and not given:
            yield f"needs the attribute {name}"


def input_faults(schema, op):
    for index, formal in enumerate(schema.inputs):
        parameter = op.input(index)
        if parameter is None:
            yield f"does not accept the input {formal.name}"
        elif formal.option == Option.Optional and not op.accepts(index, None):
            yield f"needs the optional input {formal.name}"
        elif formal.option == Option.Variadic and op.input(len(op.inputs)) is None:
            yield f"does not accept any number of {formal.name}"
    for parameter in op.inputs[len(schema.inputs) :]:
        if parameter.default is REQUIRED and parameter.kind != parameter.VAR_POSITIONAL:
            yield f"needs the input {parameter.name}"


@pytest.mark.parametrize(("domain", "name"), sorted(SCHEMAS), ids=lambda part: part or "ai.onnx")
def test_every_version_is_served_with_all_its_attributes_and_inputs(domain, name):
    faults = []
    for schema in SCHEMAS[domain, name]:
        op = find_operator(domain, name, schema.since_version)
        found = [*attribute_faults(schema, op), *input_faults(schema, op)] if op else ["is missing"]
        faults += [f"{name} {schema.since_version} {fault}" for fault in found]
    assert not faults, "; ".join(faults)


def test_operators_change_only_where_their_schemas_do():
    strays = [
        f"{name} {op.since}"
        for (domain, name), schemas in SCHEMAS.items()
        for op in all_operators().get((domain, name), [])
        if op.since not in {1, *(schema.since_version for schema in schemas)}
    ]
    assert not strays


def test_the_page_of_operators_is_current():
    page = runpy.run_path(str(DOCS / "generate_operators.py"))["page"]()
    assert (DOCS / "operators.md").read_text(encoding="utf-8") == page, "run docs/generate_operators.py"


def test_all_versions_of_an_operator_are_in_one_file():
    """The registry stops importing files once it knows an operator."""
    code = """
import importlib
from onnx2jax.ops import registry
for name in registry._files():
    before = {key: len(versions) for key, versions in registry.OPERATORS.items()}
    importlib.import_module(name)
    assert all(len(registry.OPERATORS[key]) == count for key, count in before.items()), name
"""
    subprocess.run([sys.executable, "-c", code], check=True)
