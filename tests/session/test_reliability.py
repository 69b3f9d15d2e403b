"""Faults by phase. After each, the variables are wholly old or wholly new, and nothing leaks."""

import contextlib
import os
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest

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
        signal.signal(signal.SIGINT, signal.SIG_IGN)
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
"""
STATE = """
weights, host, log = torch.zeros(9000, device=device), torch.zeros(9000), []
given = [[[Trap(armed)]]] if armed[0] in ("pack", "unpack") else None
globals().pop("fresh", None);
"""
CELL = """
given; weights += 1; host += 1; log.append(1); fresh = 1
spring(armed, "run")
made = [[[Trap(armed)]]] if armed[0] in ("pack the result", "merge") else None
"""
OLD, NEW = "old", "new"
DEATHS = ("os._exit", "segfault", "abort", "SIGKILL", "hang")
DEVICE = ("assert", "address")
# What can go wrong in the kernel's own phases: a fatal signal there is the kernel's death.
TABLE = [
    ("pack", "exception", NEW),
    *(("pack", name, OLD) for name in ("SystemExit", "memory", "disk", "interrupt")),
    ("unpack", "exception", NEW),
    *(("unpack", name, OLD) for name in (*DEATHS, *DEVICE, "SystemExit", "memory", "interrupt")),
    *(("run", name, NEW) for name in ("exception", "SystemExit", "memory", "interrupt")),
    *(("run", name, OLD) for name in (*DEATHS, *DEVICE, "disk")),
    *(("pack the result", name, NEW) for name in ("exception", "interrupt")),
    *(
        ("pack the result", name, OLD)
        for name in (*DEATHS, *DEVICE, "SystemExit", "memory", "disk")
    ),
    *(("merge", name, NEW) for name in ("exception", "interrupt")),
    *(("merge", name, OLD) for name in ("SystemExit", "memory")),
]
# Between lending and refilling, the kernel's tensors are empty.
LENT = [
    row
    for row in TABLE
    if row[0] != "pack" and row[1] in ("SIGKILL", "assert", "interrupt", "memory")
]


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


@pytest.fixture(scope="module")
def rig():
    with driver.kernel(gpu.best(simulated_only=True), simulated_only=True) as book:
        book.ok(SETUP)
        book.ok("torch.ones(1, device=device);")
        yield book


@pytest.mark.parametrize(
    ("phase", "name", "expected", "flags"),
    [*((*row, "") for row in TABLE), *((*row, "--lend") for row in LENT)],
)
def test_wholly_old_or_wholly_new(rig, phase, name, expected, flags):
    if flags or name in DEVICE:
        gpu.require(simulated_only=True)
    rig.ok(f"armed = {(phase, name)!r}\n{STATE}")
    before = footprint(rig)
    outcome = rig.run(f"%%cudaguard {flags}\n{CELL}")
    rig.ok("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert verdict(rig) == expected
    # What cannot be packed stays behind a proxy, which is exact. All else must be said.
    assert outcome.status == "error" or outcome.notes or (phase, name) == ("pack", "exception")
    assert "ipycudaguard/" not in outcome.traceback
    assert rig.ok("%%cudaguard\nweights.sum().item() >= 0").result == "True"
    rig.ok("del weights")  # which lets go of any shelved work
    assert footprint(rig) == before


def test_an_interrupt_while_lending_or_refilling_waits(rig):
    gpu.require(simulated_only=True)
    rig.ok(f"armed = ('', '')\n{STATE}")
    rig.ok("""
        resize = torch.UntypedStorage.resize_
        def interrupted(storage, size):
            if os.getpid() == KERNEL and (size == 0) == lending: os.kill(KERNEL, signal.SIGINT)
            return resize(storage, size)
        torch.UntypedStorage.resize_ = interrupted
    """)
    for lending, expected in ((True, OLD), (False, NEW)):
        rig.ok(f"lending = {lending}\nfresh = 0; del fresh")
        assert "KeyboardInterrupt" in rig.run(f"%%cudaguard --lend\n{CELL}").error
        assert verdict(rig) == expected
    rig.ok("torch.UntypedStorage.resize_ = resize")


def test_the_template_may_be_killed(rig):
    for during in (False, True):
        worker = psutil.Process(rig.worker_pid())
        template = worker.parent()
        if during:
            kill = f"os.kill({template.pid}, 9); time.sleep(0.2)"
            assert rig.ok(f"%%cudaguard\n{kill}; survived = 1\nsurvived").result == "1"
        else:
            template.kill()
        assert rig.run("%%cudaguard\nos.abort()").report["kind"] == "crash"
        assert rig.ok("%%cudaguard\n1 + 1").result == "2"
        assert not worker.is_running()
        assert len(rig.family()) == 3


def test_a_worker_that_dies_while_idle_is_replaced(rig):
    os.kill(rig.worker_pid(), signal.SIGKILL)
    assert rig.ok("%%cudaguard\n1 + 1").result == "2"


def test_another_user_has_nothing_to_open(rig):
    worker = psutil.Process(rig.worker_pid())
    for process in rig.family():
        assert not [socket for socket in process.net_connections("all") if socket.laddr]
    for name in os.listdir(f"/proc/{worker.pid}/fd"):
        status = os.stat(f"/proc/{worker.pid}/fd/{name}")
        writable = os.lstat(f"/proc/{worker.pid}/fd/{name}").st_mode & stat.S_IWUSR
        assert not (stat.S_ISREG(status.st_mode) and writable and status.st_nlink)


def test_floods_of_output_take_bounded_memory(book):
    line = "k.cu:1: f: block: [0,0,0], thread: [%d,0,0] Assertion `x < n` failed.\\n"
    book.ok("%%cudaguard\nimport os, resource")
    peak = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss"
    before = book.value(peak)
    flood = f"for n in range(1000): os.write(2, b''.join(b'{line}' % t for t in range(1000)))"
    failed = book.run(f"%%cudaguard\n{flood}\nos.abort()")
    assert [folded["count"] for folded in failed.report["asserts"]] == [1_000_000]
    assert book.value(peak) - before < 50_000
    loud = book.ok("%%cudaguard\nfor n in range(1000): print('x' * 99_999)\ndone = True")
    assert len(loud.stdout) == 100_000_000
    assert book.value(peak) - before < 500_000


def test_a_list_100_000_deep_travels(book):
    book.ok("""
        class Node:
            def __init__(self, rest): self.rest = rest
        def last(node):
            while node.rest: node = node.rest
            return node
        head = None
        for _ in range(100_000): head = Node(head)
        tail = last(head)
    """)
    book.ok(
        "%%cudaguard\nlast(head).seen, nested = True, ()\nfor _ in range(100_000): nested = nested,"
    )
    book.ok("depth = 0\nwhile nested: depth += 1; (nested,) = nested")
    assert book.value("tail.seen, depth") == (True, 100_000)


def test_200_faults_leave_memory_and_descriptors_flat(book):
    book.ok("import os, torch\nweights, bad = torch.ones(250_000), torch.tensor([10**6])")

    def faults(count):
        for n in range(count):
            ending = ("os.abort()", "weights[bad]")[n % 2]
            assert book.run(f"%%cudaguard\nweights += 1\n{ending}").report
        book.ok("import gc; gc.collect();")
        counts = footprint(book)
        return counts, sum(p.memory_info().rss for p in (psutil.Process(book.pid), *book.family()))

    (counts, memory), (later_counts, later_memory) = faults(10), faults(190)
    assert later_counts == counts
    assert later_memory - memory < 20e6
    assert book.value("weights.unique().tolist()") == [1]


@pytest.mark.parametrize("end", ["kill", "restart", "shutdown"])
def test_no_process_outlives_the_kernel(end):
    with driver.kernel() as book:
        sent = book.send("""
            %%cudaguard
            import signal, subprocess, time
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            signal.signal(signal.SIGINT, signal.SIG_IGN); print("running"); time.sleep(600)
        """)
        book.collect(sent, until="running")
        family = book.family()
        assert len(family) == 4
        if end == "kill":
            os.kill(book.pid, signal.SIGKILL)
        elif end == "restart":
            book.manager.restart_kernel()
        else:
            book.manager.shutdown_kernel()
        deadline = time.monotonic() + 60
        while alive := [p for p in family if p.is_running() and p.status() != "zombie"]:
            assert time.monotonic() < deadline, alive
            time.sleep(0.05)


def test_two_kernels_run_at_once(rig, book):
    sent = rig.send(
        "%%cudaguard\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)\nmine = 1"
    )
    rig.collect(sent, until="waiting")
    assert book.run("%%cudaguard\nimport os; os.abort()").report
    book.ok("%%cudaguard\nmine = 2")
    (rig.home / "go").touch()
    assert rig.collect(sent).status == "ok"
    assert (rig.value("mine"), book.value("mine")) == (1, 2)


def test_an_exclusive_card_is_named():
    with driver.kernel("cuda", simulated_only=True, SIMCUDA_EXCLUSIVE="1") as book:
        book.ok("import torch\nx = torch.ones(1, device=device)")
        refused = book.run("%%cudaguard\nx += 1")
        assert "exclusive mode" in refused.error
        assert "--inline" in refused.error
        assert "exclusive mode" in book.run("%%cudaguard\ntorch.ones(1, device=device)").notes[0]
        book.ok("%%cudaguard --inline\nx += 1")
        assert book.value("x.item()") == 2


def test_without_fork_or_memfd(rig):
    rig.ok(f"armed = ('', '')\n{STATE}")
    rig.ok("%config CudaGuard.start_method = 'spawn'\n%config CudaGuard.transport = 'file'")
    assert rig.run(f"%%cudaguard\n{CELL}\nfault('abort')").report["signal"] == "SIGABRT"
    if rig.value("device") == "cuda":
        assert rig.run(f"%%cudaguard\n{CELL}\nfault('assert')").report["asserts"]
    assert verdict(rig) == OLD
    rig.ok(f"%%cudaguard\n{CELL}")
    assert verdict(rig) == NEW
    worker = psutil.Process(rig.worker_pid())
    assert "ipycudaguard.worker.main" in " ".join(worker.cmdline())
    assert not any(
        "memfd:" in os.readlink(link) for link in Path(f"/proc/{worker.pid}/fd").iterdir()
    )
    rig.ok("%config CudaGuard.start_method = 'fork'\n%config CudaGuard.transport = 'memfd'")


def test_an_import_that_touches_the_driver_is_left_to_the_worker(rig, tmp_path):
    site = tmp_path / "site-packages"
    site.mkdir()
    record = "import os; born = os.getpid()\n"
    (site / "touchy.py").write_text(f"{record}import torch; torch.cuda.is_available()")
    (site / "tame.py").write_text(record)
    rig.ok(f"sys.path.append({str(site)!r})\nimport tame, touchy")
    rig.run("%%cudaguard\nos.abort()")
    cell = "tame.born != os.getpid() == touchy.born, torch.ones(1, device=device).item()"
    assert rig.ok(f"%%cudaguard\n{cell}").result == "(True, 1.0)"
