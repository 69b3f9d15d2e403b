"""Native frames for a fatal signal, on x86-64 Linux with glibc, with no compiler or debugger.

The handler cannot be Python. A crash often holds the allocator's lock, or happens on an OpenMP
thread while another thread holds the GIL and waits for it, and either would hang a callback. So
the handler is a few instructions that call glibc, which needs neither.
"""

import ctypes
import functools
import mmap
import os
import platform
import re
import signal
import struct
from collections.abc import Iterable
from pathlib import Path

from ipycudaguard.compat import probe

_MOST_FRAMES = 96
_GRACE_MICROSECONDS = 100_000
_SECONDS = 5  # should the unwinder hang on a ruined stack, SIGALRM ends the process
_SA_ONSTACK = 0x08000000
_FRAME = re.compile(r"(?P<file>[^\s(][^(]*)\((?P<symbol>[^()+]*)(?P<offset>[+-]\w+)?\) ?\[0x\w+\]")
_INTERPRETER = re.compile(r"(lib)?python[\d.]*(\.so.*)?|libffi.*|_ctypes\..*")

_kept: list[object] = []


def record_native_frames(fd: int, signals: Iterable[int]) -> None:
    if handler_works():
        _install(fd, signals, _GRACE_MICROSECONDS)


@functools.cache
def handler_works() -> bool:
    """Try the handler in a child process, where a mistake in it can do no harm."""
    supported = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"
    if not supported or probe.switched_off("native-frames"):
        return False
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            # This signal also ends the process, but it leaves no core file behind.
            _install(writing, [signal.SIGUSR2], 0)
            signal.raise_signal(signal.SIGUSR2)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, errors="replace") as dump:
        frames = native_frames(dump.read())
    works = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGUSR2 and bool(frames)
    if not works:
        probe.give_up("showing the native stack of a crash", "its self-test failed")
    return works


def _install(fd: int, signals: Iterable[int], grace: int) -> None:
    libc = ctypes.CDLL("libc.so.6")
    addresses = (ctypes.c_void_p * _MOST_FRAMES)()
    try:
        page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        unwinder = ctypes.CDLL("libgcc_s.so.1")
    except OSError:
        return
    start = ctypes.addressof(ctypes.c_char.from_buffer(page))
    lock = (ctypes.c_uint64 * 8)()
    code = _handler(libc, ctypes.addressof(addresses), ctypes.addressof(lock), fd, grace)
    page.write(code)
    if libc.mprotect(ctypes.c_void_p(start), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
        return  # the system forbids generated code
    table = ctypes.create_string_buffer(_unwind_table(start, len(code)))
    unwinder["__register_frame"](table)
    libc.backtrace(addresses, _MOST_FRAMES)  # its first call allocates
    action = struct.pack("Q128xI4xQ", start, _SA_ONSTACK, 0)
    for number in signals:
        libc.sigaction(number, action, None)
    _kept.extend((page, addresses, lock, table))


def _handler(libc: ctypes.CDLL, addresses: int, lock: int, fd: int, grace: int) -> bytes:
    def load(function: str) -> bytes:  # mov rax, function
        return b"\x48\xb8" + struct.pack("Q", ctypes.cast(libc[function], ctypes.c_void_p).value)

    def first(value: int) -> bytes:  # mov rdi, value
        return b"\x48\xbf" + struct.pack("Q", value)

    call, jump = b"\xff\xd0", b"\xff\xe0"
    steps = (
        b"\x53\x89\xfb",  # push rbx; mov ebx, edi: keep the signal's number
        # OpenMP threads fail together. One goes on, once faulthandler has had time in any other.
        first(lock) + load("pthread_mutex_lock") + call,
        first(_SECONDS) + load("alarm") + call,
        first(grace) + load("usleep") + call,
        # mov esi, the most frames
        first(addresses) + b"\xbe" + struct.pack("I", _MOST_FRAMES) + load("backtrace") + call,
        # mov esi, eax; mov edx, fd
        first(addresses) + b"\x89\xc6\xba" + struct.pack("I", fd),
        load("backtrace_symbols_fd") + call,
        b"\x89\xdf\x31\xf6" + load("signal") + call,  # mov edi, ebx; xor esi, esi: SIG_DFL
        b"\x89\xdf\x5b" + load("raise") + jump,  # mov edi, ebx; pop rbx: die of the same signal
    )
    return b"".join(steps)


def _unwind_table(start: int, length: int) -> bytes:
    """DWARF call-frame information, without which `backtrace` stops at the handler."""
    header = b"\0\0\0\0\x01\0\x01\x78\x10"  # version 1; offsets in -8 bytes; return address in r16
    rules = b"\x0c\x07\x10\x90\x01\x83\x02"  # frame at rsp + 16; return address, then rbx, below it
    common = struct.pack("I", 20) + (header + rules).ljust(20, b"\0")
    return common + struct.pack("=IIQQI", 20, len(common) + 4, start, length, 0)


def native_frames(dump: str) -> list[str]:
    """Innermost first, from the crash outward, with each run of the interpreter's as one line."""
    found = [match for line in dump.splitlines() if (match := _FRAME.fullmatch(line[:2000]))]
    libraries = [Path(match["file"]).name for match in found]
    # The first frame is the return from a signal. faulthandler's own signal adds another.
    start = max((n + 1 for n, match in enumerate(found[:8]) if match[0] == found[0][0]), default=0)
    frames: list[str] = []
    for match, library in zip(found[start:], libraries[start:], strict=True):
        if _INTERPRETER.fullmatch(library):
            line = "the Python interpreter"
        elif match["symbol"]:
            line = f"{_demangle(match['symbol'])[:200]} in {library}"
        else:
            line = f"{library}{match['offset'] or ''}"
        if frames[-1:] != [line]:
            frames.append(line)
    return frames[:_MOST_FRAMES]


def _demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return symbol
    demangle.restype = ctypes.c_void_p
    text = demangle(symbol.encode(errors="replace"), None, None, None)
    if not text:
        return symbol
    name = ctypes.string_at(text).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name
