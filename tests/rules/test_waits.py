"""The waits that checks add to training steps. They are counts, so they are the same everywhere."""

import re
import subprocess
from pathlib import Path

import gpu

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "waits.py"


def test_no_step_has_more_waits_than_it_is_allowed():
    command = [*gpu.launcher(simulated_only=True), SCRIPT, "--no-times"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert 0 < int(re.search(r"labels: (\d+)", done.stdout)[1]) <= 6
