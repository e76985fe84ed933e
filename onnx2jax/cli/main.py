"""Run, check and export ONNX models with JAX.

examples:
  onnx2jax inspect model.onnx
  onnx2jax run model.onnx -i image.npy -o outputs.npz
  onnx2jax check model.onnx --dim batch=4
  onnx2jax generate model.onnx --prompt "Once upon a time"
  onnx2jax bench --help

exit status: 0 success, 1 an error or a mismatch, 2 a malformed command
"""

import argparse
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Sequence

import jax

from onnx2jax.cli import arguments, bench, check, console, export, generate, inspection, profile, run, tune
from onnx2jax.cli.console import Report
from onnx2jax.core import Error
from onnx2jax.lowering.types import X64_ADVICE

# Each has `add_arguments` and `execute`, and its docstring is its help.
_COMMANDS = {
    "inspect": inspection,
    "run": run,
    "check": check,
    "bench": bench,
    "profile": profile,
    "tune": tune,
    "export": export,
    "generate": generate,
}

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports those signals


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. Without `argv` it also sets the process's signals."""
    if argv is None:
        _end_on_signals()
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(words, argparse.Namespace(words=words))
    try:
        report = _execute(args)
        console.show(console.to_json(report.data).splitlines() if args.json else report.lines)
        if report.afterword:
            console.note(report.afterword)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
        return _PIPE_CLOSED
    except (Error, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        console.note(f"onnx2jax: error: {_worded(error)}")
        return 1
    return 0 if report.succeeded else 1


def _end_on_signals() -> None:
    """Makes Ctrl-C and a closed pipe end the process at once.

    Python would raise an exception instead, and for Ctrl-C only once XLA has finished compiling or running.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def _execute(args: argparse.Namespace) -> Report:
    device = arguments.find_device(args.device)
    with (
        warnings.catch_warnings(),
        jax.default_device(device),
        jax.enable_x64(args.x64 or jax.enable_x64.value),
    ):
        warnings.showwarning = _show_warning
        report: Report = _COMMANDS[args.command].execute(args)
    return report


def _show_warning(message: Warning | str, *place: object, **more: object) -> None:
    console.note(f"onnx2jax: warning: {_worded(message)}")


def _worded(message: BaseException | str) -> str:
    return console.one_line(message).replace(X64_ADVICE, "Turn on 64-bit types with --x64")


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    summary, examples = _help_of(sys.modules[__name__])
    parser = argparse.ArgumentParser("onnx2jax", description=summary, epilog=examples, formatter_class=raw)
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary, examples = _help_of(module)
        usage = f"onnx2jax {name} MODEL [options]"
        command = commands.add_parser(
            name, help=summary, usage=usage, description=summary, epilog=examples, formatter_class=raw
        )
        arguments.add_model(command)
        module.add_arguments(command)
    return parser


def _help_of(module: object) -> tuple[str, str]:
    summary, _, rest = (inspect.getdoc(module) or "").partition("\n\n")
    return summary, rest
