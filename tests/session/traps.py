"""Objects that spring a fault in a chosen phase of a guarded cell, and what is checked after."""

import contextlib
import os
import time
from pathlib import Path

import driver
import gpu

# A Trap springs in the phase that it is armed for. It is reached after `weights`, so that the
# move is half done by then.
SETUP = """
import ctypes, os, random, resource, signal, sys, time, torch
KERNEL = os.getpid()
def fault(name):
    ids = torch.tensor([9], device=device) if name in ("assert", "address") else None
    if name == "exception": raise ValueError("trap")
    if name == "SystemExit": sys.exit(3)
    if name == "os._exit": os._exit(3)
    if name == "segfault": ctypes.string_at(0)
    if name == "abort": os.abort()
    if name == "SIGKILL": os.kill(os.getpid(), signal.SIGKILL)
    if name == "assert": torch.ops.simcuda.lookup(torch.ones(2, 2, device=device), ids)
    if name == "address": torch.ops.simcuda.lookup(torch.ones(2, 2, device=device), ids, False)
    if name == "memory": raise MemoryError
    if name == "disk": resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))
    if name == "interrupt": os.kill(KERNEL, signal.SIGINT); time.sleep(0.4)
    if name == "hang":
        if os.getpid() != KERNEL: signal.signal(signal.SIGINT, signal.SIG_IGN)
        for _ in range(2): os.kill(KERNEL, signal.SIGINT); time.sleep(0.15)
        ctypes.CDLL(None).sleep(600)
def spring(armed, phase):
    if armed and armed[0] == phase: fault(armed[1])
class Trap(random.Random):  # native, so that only its hook can move it
    def __init__(self, armed): self.armed = armed
    def __reduce_ex__(self, protocol): return reduce(self)
def rebuild(armed):
    spring(armed, "merge" if os.getpid() == KERNEL else "unpack")
    return Trap(armed)
def reduce(trap):
    if os.getpid() == KERNEL or trap.armed[0] == "pack the result":
        spring(trap.armed, "pack" if os.getpid() == KERNEL else "pack the result")
    return rebuild, (trap.armed,)
class Spring(random.Random):  # the kernel has one, whose hook runs when it is updated in place
    def __init__(self): self.state = "unchanged"
    def __reduce_ex__(self, protocol): return Spring, (), (self.state,)
    def __setstate__(self, state):
        if os.getpid() == KERNEL: spring(state[0], "update")
        (self.state,) = state
"""
STATE = """
weights, host, log = torch.zeros(9000, device=device), torch.zeros(9000), []
given = [[[Trap(armed)]]] if armed[0] in ("pack", "unpack") else None
old = Spring()
globals().pop("fresh", None);
"""
CELL = """
given; weights += 1; host += 1; log.append(1); fresh = 1
spring(armed, "run")
if armed[0] == "update": old.state = armed
made = [[[Trap(armed)]]] if armed[0] in ("pack the result", "merge") else None
"""
OLD, NEW = "old", "new"


def verdict(book):
    state = book.value("weights.unique().tolist(), host.unique().tolist(), log, 'fresh' in dir()")
    return {repr(([0.0], [0.0], [], False)): OLD, repr(([1.0], [1.0], [1], True)): NEW}[repr(state)]


def footprint(book):
    """Processes, descriptors and the bytes in shared files, once the next worker has settled."""
    book.ok("%%cudaguard\npass")
    # A template that has handed over to its child is a zombie until the keeper's next round.
    deadline = time.monotonic() + 5
    while len(book.family()) > 3 and time.monotonic() < deadline:
        time.sleep(0.05)
    targets = {}
    for link in Path(f"/proc/{book.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets[link] = os.readlink(link)
    # IPython's history files and the kernel's event descriptors come and go at times of their own.
    # The guard opens neither kind: it has pipes, sockets, memfds and unnamed files.
    held = [t for t in targets.values() if not t.startswith((str(book.home), "anon_inode"))]
    shared = [link for link, target in targets.items() if "memfd:ipycudaguard" in target]
    return len(book.family()), len(held), sum(link.stat().st_size for link in shared)


@contextlib.contextmanager
def rigged():
    """A kernel with the traps, on the simulated GPU where that can run."""
    with driver.kernel(gpu.best(simulated_only=True), simulated_only=True) as book:
        book.ok(SETUP)
        book.ok("torch.ones(1, device=device);")
        yield book
