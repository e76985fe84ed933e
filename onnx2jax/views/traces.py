"""Times the operations of a compiled program. JAX's profiler has their times, and its HLO has their nodes."""

import re
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import jax

from onnx2jax.core import Error
from onnx2jax.lowering.context import scope_name

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = .*?[\])}] ([\w-]+)\((.*)")
_CONTAINERS = ("while", "conditional", "call")  # whose events hold those of their bodies
_SECONDS, _MAX_RUNS = 0.5, 20


def node_seconds(call: Callable[[], object], hlo: str, nodes: Collection[str]) -> tuple[Counter[str], float]:
    """The seconds of each node in one call, and those of the whole call. "" is for work of no node."""
    owners, runs = _owners(hlo, {scope_name(name): name for name in nodes}), 0
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise Error(f"JAX's profiler cannot start: {error}") from None
        try:
            start = time.perf_counter()
            while runs < 2 or (runs < _MAX_RUNS and time.perf_counter() < start + _SECONDS):
                call()
                runs += 1
            whole = time.perf_counter() - start
        finally:
            jax.profiler.stop_trace()
        (file,) = Path(folder).rglob("*.xplane.pb")
        spans = [(a, b, owners[name]) for a, b, name in _events(file) if name in owners]
    return Counter(
        {name: nanoseconds / 1e9 / runs for name, nanoseconds in _shared(spans).items()}
    ), whole / runs


def _events(file: Path) -> Iterator[tuple[float, float, str]]:
    """The start, the end and the HLO name of each operation that ran."""
    planes = list(jax.profiler.ProfileData.from_file(str(file)).planes)
    devices = [x for x in planes if x.name.startswith("/device:") and any(True for _ in x.lines)]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about jaxlib's own types
        events = [
            (x, dict(x.stats)) for plane in devices or planes for line in plane.lines for x in line.events
        ]
    for event, stats in events:
        if "hlo_op" in stats:
            yield event.start_ns, event.end_ns, str(stats["hlo_op"])


def _shared(spans: list[tuple[float, float, str]]) -> Mapping[str, float]:
    """The time of each name. Operations that run at once share their time."""
    changes = sorted((at, step, name) for a, b, name in spans for at, step in ((a, 1), (b, -1)))
    totals, running, last = dict[str, float](), Counter[str](), 0.0
    for at, step, name in changes:
        active = +running
        for each, count in active.items():
            totals[each] = totals.get(each, 0) + (at - last) * count / active.total()
        running[name], last = running[name] + step, at
        running = Counter({x: n for x, n in running.items() if n})
    return totals


def _owners(hlo: str, scopes: Mapping[str, str]) -> dict[str, str]:
    """The node of each instruction. A fusion counts for its product, and an unnamed copy for its operand."""
    owners: dict[str, str] = {}
    mains: dict[str, tuple[bool, str]] = {}  # for each computation: whether it has a product, and its node
    computation, containers = "", set[str]()
    for line in hlo.splitlines():
        if not (found := _INSTRUCTION.match(line)):
            computation = "".join(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(", line)) or computation
            continue
        name, kind, rest = found.groups()
        has_product, inner = mains.get("".join(re.findall(r"calls=%?([\w.-]+)", rest)), (False, ""))
        own = _node("".join(re.findall(r'op_name="((?:[^"\\]|\\.)*)"', rest)), scopes)
        operands = (owners.get(x) for x in re.findall(r"%([\w.-]+)", rest))
        owners[name] = (inner if has_product else "") or own or inner or next(filter(None, operands), "")
        if owners[name] and not mains.get(computation, (False,))[0]:
            mains[computation] = kind in ("dot", "convolution"), owners[name]
        containers |= {name} if kind in _CONTAINERS else set()
    return {name: node for name, node in owners.items() if name not in containers}


def _node(escaped: str, scopes: Mapping[str, str]) -> str:
    """The innermost node in a name such as "jit(f)/transpose(jvp(layer/MatMul))/dot_general"."""
    text = escaped.encode().decode("unicode_escape").encode("latin-1", "replace").decode(errors="replace")
    marks = [x.start() for x in re.finditer("[/()]", text)]
    spans = (text[start + 1 : end] for end in reversed(marks) for start in (-1, *marks) if start < end)
    return next((scopes[x] for x in spans if x in scopes), "")
