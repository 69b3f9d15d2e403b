"""How an exception is put in words. It needs no torch, so the kernel may use it at any time."""

import re
import sys
from typing import Literal, TypeVar

from ipycudaguard.report import GuardError

_Error = TypeVar("_Error", bound=BaseException)
_MOST_TEXT = 4000

_DEVICE_TEXT = re.compile(
    r"CUDA|cuda runtime error|HIP error|CUBLAS|cublas|cuDNN|cuFFT|NCCL|device-side assert"
    r"|unable to find an engine"
)
_NO_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory|CU\w+_STATUS_\w*ALLOC\w*_FAILED")
_STICKY = {
    "device-side assert": "A kernel failed an assert on the GPU",
    "illegal memory access": "A kernel read or wrote memory outside its tensors",
    "misaligned address": "A kernel used a misaligned address",
    "illegal instruction": "A kernel ran an illegal instruction",
    "launch timed out": "A kernel ran too long, and the driver's watchdog stopped it",
    "unspecified launch failure": "A kernel failed on the GPU, and the driver does not say why",
}

Shortage = Literal["memory", "exclusive"]


def text(error: BaseException) -> str:
    try:
        return str(error)[:_MOST_TEXT].strip()
    except Exception:  # the user's own `__str__`
        return ""


def first_line(error: BaseException) -> str:
    return text(error).partition("\n")[0][:300]


def summary(error: BaseException) -> str:
    return ": ".join(filter(None, (type(error).__name__, first_line(error))))


def chain(error: BaseException) -> list[BaseException]:
    """The error, then the one that it was raised from or during, and so on."""
    links = [error]
    while (link := links[-1].__cause__ or links[-1].__context__) and link not in links:
        links.append(link)
    return links


def is_about_device(message: str) -> bool:
    """Whether a dead context can have caused an error with this text."""
    return bool(_DEVICE_TEXT.search(message))


def sticky_meaning(message: str) -> str | None:
    """What has killed the context, if the driver's message says that."""
    return next((words for said, words in _STICKY.items() if said in message), None)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether PyTorch, cuBLAS or cuDNN could not allocate on the GPU."""
    if isinstance(error, GuardError):  # Reading its text would write its report too early.
        return False
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(first_line(error)))


def forget_last_error() -> None:
    """Python keeps the last error for a debugger, and with it every local of its frames."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


def shown_as(error: _Error, lines: list[str]) -> _Error:
    """Have IPython show these lines in place of the error's traceback."""
    vars(error)["_render_traceback_"] = lines.copy
    return error


def shortage(error: BaseException) -> Shortage | None:
    """What the machine lacked, if that caused the error. CUDA's own errors say so only in text."""
    said = first_line(error)
    if isinstance(error, MemoryError) or "out of memory" in said.lower():
        return "memory"
    return "exclusive" if "busy or unavailable" in said else None
