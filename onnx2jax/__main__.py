"""`python -m onnx2jax`."""

import sys

from onnx2jax.cli.main import main

sys.exit(main())
