"""JAX's symbolic size for each free axis of an export, from `--dim` and `--constraint`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import cast

import jax

from onnx2jax.cli import samples
from onnx2jax.core import InputError
from onnx2jax.lowering import symbolic
from onnx2jax.runtime.program import check_names
from onnx2jax.runtime.specs import TensorSpec

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "min": jax.core.min_dim,
    "max": jax.core.max_dim,
    "mod": operator.mod,
    "floordiv": operator.floordiv,
}
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_RELATIONS = {ast.LtE: "<=", ast.GtE: ">=", ast.Eq: "==", ast.Lt: "+ 1 <=", ast.Gt: "- 1 >="}
_RESERVED = ("_", *_FUNCTIONS)  # in JAX's symbolic shapes
_NAME = r"[^\W\d]\w*"
# JAX's parser has no one error for text that it cannot read.
_REFUSALS = (
    ArithmeticError, AssertionError, LookupError, NotImplementedError, RecursionError, SyntaxError, TypeError,
    ValueError, jax.errors.InconclusiveDimensionOperation,
)  # fmt: skip


def symbolic_sizes(
    specs: Sequence[TensorSpec], stated: Mapping[str, str], constraints: Sequence[str]
) -> dict[str, int]:
    """JAX's size for each free axis, which is symbolic unless `stated` gives it a number.

    `stated` may also give an expression. Names that JAX cannot parse are replaced.
    """
    free = list(dict.fromkeys(symbol for _, _, symbol in samples.free_axes(specs)))
    check_names("the inputs have no free axis", stated, free)
    are_usable = all(x.isascii() and x.isidentifier() and x not in _RESERVED for x in free if x not in stated)
    texts = {x: stated.get(x, x if are_usable else f"size{i}") for i, x in enumerate(free)}
    scope = jax.export.SymbolicScope()
    sizes = {name: _parsed(name, text, scope) for name, text in texts.items()}
    symbols = dict.fromkeys(name for size in sizes.values() for name in _names_in(str(size)))
    # A symbol stands for itself, and the name of an axis for its size.
    meanings = sizes | {name: _size(name, scope) for name in symbols}
    accepted: list[str] = []
    for text in constraints:
        accepted += _comparisons(text, meanings)
        try:
            scope = jax.export.SymbolicScope(accepted)
            for name in symbols:  # JAX finds a contradiction only once it is asked something
                symbolic.bounds(_size(name, scope))
        except _REFUSALS as error:
            raise InputError(f'--constraint "{text}" cannot be used: {_reason(error)}') from None
    return {name: _size(text, scope) for name, text in texts.items()}


def _size(text: str, scope: jax.export.SymbolicScope) -> int:
    (size,) = jax.export.symbolic_shape(text, scope=scope)
    return cast(int, size)  # it stands in for one


def _parsed(name: str, text: str, scope: jax.export.SymbolicScope) -> int:
    with suppress(*_REFUSALS):
        return _size(text, scope)
    raise InputError(f'--dim takes a size or an expression such as 32*h, not "{name}={text}"')


def _names_in(text: str) -> list[str]:
    return [name for name in re.findall(_NAME, text) if name not in _RESERVED]


def _comparisons(text: str, meanings: Mapping[str, int]) -> list[str]:
    """Translates one `--constraint` into constraints in JAX's symbols and grammar.

    That grammar has no parentheses, no `<`, and no chains such as `2 <= n <= 8`.
    """
    values: dict[str, int] = {}

    def placeholder(match: re.Match[str]) -> str:
        name = match.group()
        if name in _FUNCTIONS and text[match.end() :].lstrip().startswith("("):
            return name
        check_names(f'--constraint "{text}": there is no size', [name], meanings)
        values[key := f"size{len(values)}"] = meanings[name]
        return key

    known = (rf"(?<!\w){re.escape(name)}(?!\w)" for name in sorted(meanings, key=len, reverse=True))
    with suppress(*_REFUSALS):
        match ast.parse(re.sub("|".join([*known, _NAME]), placeholder, text).strip(), mode="eval").body:
            case ast.Compare(first, relations, others):
                sides = [_value(side, values) for side in (first, *others)]
                forms = [_RELATIONS[type(relation)] for relation in relations]
                return [_spelled(a, form, b) for form, (a, b) in zip(forms, pairwise(sides), strict=True)]
    raise InputError(
        f'--constraint takes a comparison such as "seq <= 512" or "past + seq <= 4096", not "{text}"'
    )


def _spelled(left: int, relation: str, right: int) -> str:
    """The text of one constraint, with the sides of an `==` in an order that JAX accepts.

    JAX replaces the left by the right, so the left cannot be a number or a symbol of the right.
    """
    if relation == "==" and (isinstance(left, int) or str(left) in _names_in(str(right))):
        left, right = right, left
    return f"{left} {relation} {right}"


def _value(tree: ast.expr, values: Mapping[str, int]) -> int:
    match tree:
        case ast.Constant(int(number)) if number < 2**63:
            return number
        case ast.Name(name):
            return values[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, values)
        case ast.BinOp(left, operation, right):
            return _OPERATORS[type(operation)](_value(left, values), _value(right, values))
        case ast.Call(ast.Name(name), [left, right], []):
            return _FUNCTIONS[name](_value(left, values), _value(right, values))
    raise SyntaxError(ast.unparse(tree))


def _reason(error: Exception) -> str:
    if "Unsatisfiable" in str(error):
        return "no sizes of 1 or more satisfy it, together with the other options"
    if "Invalid equality" in str(error):
        return "the left of == must be one term"
    return str(error).partition("\n")[0]
