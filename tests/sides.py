"""A kernel's and a worker's object tables in one process, for tests that need no kernel."""

import functools
import os
import tempfile
import types

from ipycudaguard.proxy.tables import KernelTable, WorkerTable
from ipycudaguard.state.graph.changes import ChangeDetector
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.transfer import pack, unpack
from ipycudaguard.state.modules.resolver import Resolver, specials
from ipycudaguard.state.modules.watcher import ModuleWatcher

_watcher = functools.cache(ModuleWatcher)


def resolver(**variables):
    main = types.ModuleType("__main__")
    vars(main).update(variables)
    _watcher().update(_watcher().stale())
    shell = types.SimpleNamespace(user_ns=vars(main), user_module=main)
    return Resolver(_watcher(), specials(shell))


def blob_file():
    with tempfile.TemporaryFile() as file:
        return BlobFile(os.dup(file.fileno()))


class Worker:
    """Copies of `values`, which `kernel` has sent."""

    def __init__(self, values, kernel=None):
        self.kernel, self.table = kernel or KernelTable(resolver()), WorkerTable(resolver())
        self.detector, file = ChangeDetector(self.table), blob_file()
        self.kernel.variables.update(values)
        copies, built = unpack(self.table, pack(self.kernel, values.items(), file), file)
        self.detector.mark(built)
        self.copies = types.SimpleNamespace(**dict(zip(values, copies, strict=True)))

    def changes(self):
        return self.detector.changes(self.detector.everything(), with_bytes=True)

    def pack(self, file, **new):
        return pack(self.table, new.items(), file, self.changes().updated)

    def send_back(self, **new):
        file = blob_file()
        return unpack(self.kernel, self.pack(file, **new), file)[0]
