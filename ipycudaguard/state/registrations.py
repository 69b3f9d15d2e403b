"""Says where a cell registers a function with the interpreter, from which it cannot be copied."""

import types

from ipycudaguard.report.messages import note
from ipycudaguard.state.reach import mentions

# Each module, and the names of which a cell must use one to register something with it.
_REGISTRIES = {
    "atexit": {"register"},
    "codecs": {"register", "register_error"},
    "signal": {"SIGUSR1"},
}


def notes(cell: types.CodeType) -> list[str]:
    found = mentions(cell)
    modules, names = found.read | found.imports, found.read | found.attributes
    used = (module for module, calls in _REGISTRIES.items() if module in modules and calls & names)
    return [note("own-registry", module=module) for module in used]
