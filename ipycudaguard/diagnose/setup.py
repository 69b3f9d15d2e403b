"""The report for a GPU that cannot be used at all. It says which fact of the set-up is at fault."""

import os
import re
import sys

from ipycudaguard.diagnose import editor, exceptions, frames
from ipycudaguard.diagnose.frames import is_library, is_ours, shortened
from ipycudaguard.diagnose.scope import Scope
from ipycudaguard.introspection import is_a
from ipycudaguard.report import Frame, Hint, Origin, Report
from ipycudaguard.report.messages import hint, note

_IN_FORK = "Cannot re-initialize CUDA in forked|in DataLoader worker(?s:.*)initialization error"
_NO_KERNELS = "no kernel image is available"
_NO_SUCH_DEVICE = (
    r"invalid device ordinal|Invalid device id|CUDA device \d+ but torch.cuda.device_count"
    r"|device >= 0 && device < num_gpus"
)
_NO_GPU = (
    "not compiled with CUDA|not linked with support for cuda|No CUDA GPUs are available"
    "|Found no NVIDIA driver|driver on your system is too old|driver version is insufficient"
    r"|torch.cuda.is_available\(\) is False|no CUDA-capable device|without ATen_cuda"
)
_ANY = re.compile("|".join([_IN_FORK, _NO_KERNELS, _NO_SUCH_DEVICE, _NO_GPU]))
_VISIBLE = "CUDA_VISIBLE_DEVICES"

Finding = tuple[str, Hint]


def explain(error: BaseException, scope: Scope) -> Report | None:
    said = exceptions.plain_text(error) if is_a(error, (RuntimeError, AssertionError)) else None
    if not (said and "torch" in sys.modules and _ANY.search(said)):
        return None
    finding: Finding
    if re.search(_IN_FORK, said):
        finding = note("setup/fork"), hint("forked-worker")
    elif re.search(_NO_KERNELS, said):
        finding = _no_kernels()
    elif re.search(_NO_SUCH_DEVICE, said) and sys.modules["torch"].cuda.device_count():
        finding = _no_such_device()
    else:
        finding = _no_gpu(said)
    report = Report("setup", str(finding[0]), [finding[1]])
    report.message = said.rpartition(f"\n{type(error).__name__}: ")[2].partition("\n")[0]
    stack = editor.renumbered(frames.places(frames.with_magics(error, scope.namespace), scope))
    frames.locate(report, stack, scope)
    quoted = quoted_in(said)
    report.stack += quoted
    report.origins = [Origin("value", frame) for frame in quoted if frame.user][-1:]
    return report


def _no_gpu(said: str) -> Finding:
    torch, visible = sys.modules["torch"], os.environ.get(_VISIBLE)
    if not (torch.version.cuda or torch.version.hip):
        return note("setup/cpu-build", version=torch.__version__), hint("cpu-build")
    if "too old" in said or "insufficient" in said:
        # The driver gives the newest CUDA that it supports, as 11040 for 11.4.
        found = re.search(r"found version (\d+)", said)
        most = f"CUDA {int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}" if found else "less"
        return note("setup/old-driver", cuda=torch.version.cuda, most=most), hint("old-driver")
    if "no NVIDIA driver" in said:
        return note("setup/no-driver"), hint("no-driver", "!nvidia-smi")
    if visible is None:
        return note("setup/no-gpu"), hint("no-driver", "!nvidia-smi")
    # CUDA stops reading the list at the first entry that is no GPU's.
    hides_all = not re.match(r"\s*(\d|GPU-|MIG-)", visible)
    code = "setup/hidden" if hides_all else "setup/none-visible"
    return note(code, value=repr(visible)), hint("visible-devices", "!nvidia-smi -L")


def _no_such_device() -> Finding:
    count, visible = sys.modules["torch"].cuda.device_count(), os.environ.get(_VISIBLE)
    seen = "only `cuda:0`" if count == 1 else f"`cuda:0` to `cuda:{count - 1}`"
    advice = hint("renumbered", value=repr(visible)) if visible else hint("no-such-device")
    return note("setup/no-such-device", seen=seen), advice


def _no_kernels() -> Finding:
    cuda = sys.modules["torch"].cuda
    own, built = "sm_{}{}".format(*cuda.get_device_capability()), cuda.get_arch_list()
    gpu = cuda.get_device_name()
    if own in built:
        return note("setup/extension", gpu=gpu, own=own), hint("rebuild-extension")
    return note("setup/no-kernels", gpu=gpu, own=own, built=", ".join(built)), hint("other-build")


def quoted_in(message: str) -> list[Frame]:
    """The frames of a loader's worker or of a replica, whose error PyTorch passes on as text."""
    found = re.findall(r'File "(.+)", line (\d+), in (.+)\n(?:    (.*))?', message)
    return [
        Frame(file, int(line), function, shortened(source), not is_library(file))
        for file, line, function, source in found
        if not is_ours(file)
    ]
