"""Settle on a real GPU what the simulated one cannot, and write one file to attach to an issue."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

_MODULES = "torch numpy ipykernel ipywidgets psutil wcwidth xxhash pytest pytest_timeout".split()
# The part of the time that the steps which run side by side may take.
_SHARED_PART = 0.5
_CARD = """
import json, torch
card = torch.cuda.get_device_properties(0)
print(json.dumps({
    "Card": card.name,
    "Memory": f"{card.total_memory / 1e9:.1f} GB",
    "Compute capability": f"{card.major}.{card.minor}",
    "Cards": f"{torch.cuda.device_count()}, of which the first was used",
    "torch": f"{torch.__version__}, for CUDA {torch.version.cuda}",
}))
"""


def main() -> NoReturn:
    start = time.monotonic()
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"), metavar="FILE")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit (9.5)")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the simulated GPU")
    parser.add_argument("--short", action="store_true", help="run a few steps, at a small size")
    options = parser.parse_args()
    if missing := [name for name in _MODULES if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} lacks some packages: pip install {' '.join(missing)}")
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK):
        parser.error(f"{options.output} cannot be written")

    from gpu_check import page, plan, steps  # These need the packages.

    python = [str(steps.ROOT / "tests/simcuda/run")] * options.simulated + [sys.executable]
    asked = subprocess.run([*python, "-c", _CARD], capture_output=True, text=True)
    if asked.returncode:
        said = asked.stderr.strip().rpartition("\n")[2]
        parser.error(
            f"no GPU can be used ({said})" + ". Try --simulated." * (not options.simulated)
        )
    facts = json.loads(asked.stdout.splitlines()[-1]) | _versions(steps.ROOT)
    simulated = facts["Card"] == "Simulated GPU"
    paths = [steps.ROOT, steps.ROOT / "scripts", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ["IPYCUDAGUARD_TEST_GPU"] = "simulated" if simulated else "real"

    runner, lock = steps.Runner(python, simulated, options.short), threading.Lock()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: setattr(runner, "stopped", True))
    by_step = {id(s): steps.not_run(s, "not reached") for s in plan.TOGETHER + plan.ALONE}

    def save() -> list[steps.Result]:
        results = [result for group in by_step.values() for result in group]
        took = {"Took": f"{time.monotonic() - start:.0f} s"}
        options.output.write_text(page.render(facts | took, results, simulated), "utf-8")
        return results

    def run(step: plan.Step, share: float) -> None:
        results = runner.run(step, start + 60 * options.minutes * share)
        with lock:
            by_step[id(step)] = results
            save()  # If the machine hangs later, the file has what is known by now.
            print("\n".join(f"{r.verdict:<9}{r.name}" for r in results), flush=True)

    print(f"Checking {facts['Card']}, for at most {options.minutes:g} minutes.", flush=True)
    save()
    # Each step holds up to three contexts, which a small card must have room for.
    at_once = min(len(os.sched_getaffinity(0)), int(float(facts["Memory"].split()[0]) / 2.5))
    with ThreadPoolExecutor(max(1, at_once)) as pool:
        list(pool.map(lambda step: run(step, _SHARED_PART), plan.TOGETHER))
    for step in plan.ALONE:
        run(step, 1)
    results = save()
    print(f"{page.tally(results)}. The results are in {options.output}.")
    verdicts = {result.verdict for result in results}
    sys.exit(steps.FAILED in verdicts or steps.PASSED not in verdicts)


def _versions(root: Path) -> dict[str, str]:
    return {
        "Driver": _first_line("nvidia-smi --query-gpu=driver_version --format=csv,noheader", root),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "Processors": str(len(os.sched_getaffinity(0))),
        "IPython": importlib.metadata.version("ipython"),
        "ipykernel": importlib.metadata.version("ipykernel"),
        "Commit": _first_line("git rev-parse --short HEAD", root),
    }


def _first_line(command: str, folder: Path) -> str:
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    return "unknown" if done.returncode else done.stdout.partition("\n")[0]
