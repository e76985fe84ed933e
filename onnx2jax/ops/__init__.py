"""Each ONNX operator as a function over core values, in a folder per subject and a file per family.

Importing this package imports every file in it, which registers their operators.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
