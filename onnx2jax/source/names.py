"""Makes identifiers from a file's names, which may hold anything."""

import builtins
import keyword
import re
from collections import Counter
from collections.abc import Container, Sequence
from itertools import count

from onnx2jax.reader.exporters import ModulePath, common_path

_MAX_LENGTH = 36
# Ruff takes the last three for digits.
RESERVED = {*keyword.kwlist, *dir(builtins), "jax", "jnp", "lax", "np", "params", "p", "l", "o", "i"}


def identifier(name: str, default: str) -> str:
    """The name in snake case, of ASCII letters and digits alone, or `default` if it has no letter."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-200:]).lower())
    while words[1:] and len("_".join(words)) > _MAX_LENGTH:
        words.pop(0)
    text = "_".join(words)[:_MAX_LENGTH]
    return text if text[:1].isalpha() else "_".join(filter(None, (default, text)))


def unused(name: str, *taken: Container[str]) -> str:
    """The name itself, or else the name with the first free number."""
    candidates = (f"{name}_{n}" if n > 1 else name for n in count(1))
    return next(x for x in candidates if not any(x in names for names in taken))


def short_keys(paths: Sequence[ModulePath], defaults: Sequence[str]) -> list[str]:
    """A distinct key for each path: its shortest ending that tells it apart, or with no path its default."""
    named = [path for path in paths if path]
    if len({path[-1] for path in named}) == 1 < min(len(named), *map(len, named)):
        return short_keys([path[:-1] for path in paths], defaults)
    start = min([len(common_path(named)), *(len(path) - 1 for path in named)])
    start -= start > 0 and any(path[start].isdecimal() for path in named)
    endings = Counter(path[i:] for path in named for i in range(start, len(path)))
    keys: dict[str, None] = {}
    numbers = Counter[str]()
    for path, default in zip(paths, defaults, strict=True):
        tails = (path[i:] for i in reversed(range(start, len(path))) if not path[i].isdecimal())
        ending = next((x for x in tails if endings[x] == 1), path[start:])
        key = identifier("_".join(ending), default)
        numbers[key] += 1
        keys[unused(f"{key}_{numbers[key]}" if numbers[key] > 1 else key, keys)] = None
    return list(keys)
