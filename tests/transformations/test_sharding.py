import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path


def run_together(*argument_lists):
    """Runs `devices.py` once for each list of arguments. Proxies are dropped, since gRPC would obey them."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with ExitStack() as stack:
        processes = []
        for arguments in argument_lists:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.transformations.devices", *arguments],
                cwd=Path(__file__).parents[2],
                env={**environment, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""},
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            _, errors = process.communicate(timeout=600)
            assert process.returncode == 0, errors


def test_four_devices_with_auto_explicit_and_manual_axes():
    run_together([])


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together([address, "0"], [address, "1"])
