"""Compares sets of XLA's flags. XLA reads them once, so each timing takes a process of its own."""

import argparse
import json
import os
import statistics
import subprocess
import sys

from onnx2jax.cli import console
from onnx2jax.cli.console import Report
from onnx2jax.core import InputError
from onnx2jax.core.text import duration, table

_CHILD = """
import sys
from onnx2jax.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def compare(args: argparse.Namespace) -> Report:
    """Runs the same `bench` with each set in turn, for some rounds. One set is compared with none."""
    sets = args.xla_flags if args.xla_flags[1:] else ["", *args.xla_flags]
    rounds = [[_timed(args, flags) for flags in sets] for _ in range(args.rounds)]
    rows, data = [["XLA_FLAGS", "compile", "latency", "time ratio"]], []
    for i, flags in enumerate(sets):
        compiling, latency = (
            statistics.median(x[i][name] for x in rounds) for name in ("compile", "latency")
        )
        ratio = statistics.median(x[i]["latency"] / x[0]["latency"] for x in rounds)
        data.append({"flags": flags, "compile": compiling, "latency": latency, "time_ratio": ratio})
        rows.append([flags or "(none)", duration(compiling), duration(latency), f"{ratio:.2f}"])
    return Report({"xla_flags": data}, table(rows))


def _timed(args: argparse.Namespace, flags: str) -> dict[str, float]:
    environment = {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip(),
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }
    command = [sys.executable, "-c", _CHILD, *args.words[:1], "--alone", "--json", *args.words[1:]]
    with console.progress(f"timing with {flags or 'no flags'}"):
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, errors="replace"
        )
    if done.returncode:
        raise InputError(f'the run with XLA_FLAGS="{flags}" failed: {console.one_line(done.stderr[-400:])}')
    seconds: dict[str, float] = json.loads(done.stdout)["seconds"]
    return seconds
