"""Does the work of the `.pth` file where the package is not installed, as in a plain checkout.

Any Python that inherits PYTHONPATH runs this, so it must suit old versions too.
"""

import importlib
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _here]

if sys.hexversion >= 0x030B0000:
    sys.path.insert(0, os.path.normpath(os.path.join(_here, "..", "..", "..")))
    importlib.import_module("ipycudaguard")
    del sys.path[0]
    importlib.import_module("ipycudaguard.children.startup").start()

# This file has hidden the system's own. If there is none, Python ignores the ImportError.
del sys.modules["sitecustomize"]
importlib.import_module("sitecustomize")
