"""What PyTorch's launchers are told of a fault, and how their own errors are recognised."""

import contextlib
import json
import os
from pathlib import Path

from ipycudaguard.report import Report, wording

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_CHILD_FAILED = {"ChildFailedError", "ProcessException", "CalledProcessError"}


def write_error_file(report: Report, when: float) -> None:
    """`torchrun` quotes this file in its summary, and takes the earliest as the root cause."""
    if not (path := os.environ.get(_ERROR_FILE)):
        return
    # It compares whole seconds, and a rank that only lost its peer fails within the same one.
    extra = {
        "py_callstack": f"{report.headline}\n{wording.context(report)}",
        "timestamp": str(int(when) - 1),
        "report": report.to_json(),
    }
    with contextlib.suppress(OSError):
        replace_file(
            path, json.dumps({"message": {"message": report.headline, "extraInfo": extra}})
        )


def replace_file(path: str, text: str) -> None:
    """No reader sees half of the text, even if the writer is killed."""
    Path(partial := f"{path}.{os.getpid()}.part").write_text(text, "utf-8")
    os.replace(partial, path)


def is_first_to_fail() -> bool:
    """Whether no other rank of this `torchrun` has asked before, on this machine."""
    # The launcher gives each rank a folder, within one for the attempt.
    attempt = Path(os.environ.get(_ERROR_FILE, "")).parent.parent
    try:
        if attempt.name.startswith("attempt_"):
            (attempt / "ipycudaguard-reported").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def blamed_rank(error: BaseException) -> int | None:
    """The rank that the summary in an elastic launcher's error calls the root cause."""
    first_failure = getattr(error, "get_first_failure", None)
    return int(first_failure()[0]) if first_failure else None


def is_about_a_child(error: BaseException) -> bool:
    """Whether the error only says that a child process has failed."""
    kinds = (kind for link in (error, error.__cause__) for kind in type(link).__mro__)
    return any(kind.__name__ in _CHILD_FAILED for kind in kinds)
