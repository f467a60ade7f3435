"""Shorten the start of every Python process of the tests. conftest.py puts this folder on PYTHONPATH."""

import gc
import sys

# By default the collector takes a third of the time of `import torch`, in which it finds next to nothing.
gc.set_threshold(100_000)

# If JupyterLab is installed, nbformat's jsonschema imports this, which compiles a grammar for two seconds. It
# checks IRIs, which no notebook holds.
sys.modules["rfc3987_syntax"] = None
