"""Two real ranks over gloo: the one that fails has the report, and the other does not hang."""

import json

import pytest
import torch

from children.programs import GUARD, RANKS, RANKS_LINE, python, torchrun, write


def saved(folder):
    return json.loads((folder / "r.json").read_text())


def test_under_torchrun(tmp_path):
    write(tmp_path, "train.py", RANKS + "train('cuda')")
    logs = ["--log-dir", "logs"]
    done = python(
        tmp_path, *torchrun(), *logs, *GUARD, "--report", "r.json", "train.py", device="simulated"
    )
    report = saved(tmp_path)
    assert (done.returncode, report["rank"], report["line"]) == (1, 1, RANKS_LINE)
    assert (report["loop"], report["device"]) == ({"step": "1"}, "cuda:0")
    assert done.stderr.count("cudaguard: ") == 1
    root_cause = done.stderr.rpartition("Root Cause")[2]
    assert "rank      : 1" in root_cause and report["headline"] in root_cause
    (error_file,) = tmp_path.glob("logs/*/attempt_0/1/error.json")
    assert json.loads(error_file.read_text())["message"]["extraInfo"]["report"] == report


def test_a_mistake_that_every_rank_makes_has_one_report(tmp_path):
    write(tmp_path, "train.py", "import os\nos.abort()")
    done = python(tmp_path, *torchrun(), *GUARD, "--report", "r.json", "train.py")
    assert done.stderr.count("Stack, innermost last") == 1
    assert f"\nRank {saved(tmp_path)['rank']} · " in done.stderr


def test_a_failed_rank_that_a_thread_keeps_alive_is_ended(tmp_path):
    source = """
        import threading, torch
        from ipycudaguard.children import endings
        endings.GRACE_SECONDS = 0.2
        threading.Thread(target=threading.Event().wait).start()
        torch.ones(2)[torch.tensor([2])]
    """
    write(tmp_path, "train.py", source)
    done = python(tmp_path, *GUARD, "train.py", env={"RANK": "3"})
    assert done.returncode == 1 and "Rank 3 has failed, and was still running" in done.stderr


def test_a_rank_finishes_its_report_before_the_launcher_ends_it(tmp_path):
    source = """
        import os, signal, torch
        from ipycudaguard.diagnose.memory import explain
        usual = explain.explain
        explain.explain = lambda *given: os.kill(os.getpid(), signal.SIGTERM) or usual(*given)
        torch.empty(1 << 42, device="cuda")
    """
    write(tmp_path, "train.py", source)
    done = python(tmp_path, *GUARD, "train.py", device="cuda", env={"RANK": "1"})
    assert done.returncode == -15 and "Rank 1 · `train.py`, line 5" in done.stderr


def test_a_rank_whose_clean_up_fails_too_still_reports_its_fault(tmp_path):
    source = "import torch\ntry: torch.ones(2)[torch.tensor([2])]\nfinally: open('absent/last.pt')"
    write(tmp_path, "train.py", source)
    done = python(tmp_path, *GUARD, "--report", "r.json", "train.py", env={"RANK": "1"})
    assert (done.returncode, saved(tmp_path)["rank"], saved(tmp_path)["line"]) == (1, 1, 2)
    assert done.stderr.count("cudaguard: ") == 1 and "FileNotFoundError" in done.stderr


def test_a_fault_that_a_library_handles_is_not_blamed_for_a_later_kill(tmp_path):
    source = """
        import os, signal, torch
        exec("def attempt(f):\\n try: f()\\n except IndexError: print('handled', flush=True)")
        attempt(lambda: torch.ones(2)[torch.tensor([2])])
        os.kill(os.getpid(), signal.SIGTERM)
    """
    write(tmp_path, "train.py", source)
    done = python(tmp_path, *GUARD, "train.py", env={"RANK": "0"})
    assert (done.returncode, done.stdout, done.stderr) == (-15, "handled\n", "")


SHARDS = """
import json, torch, torch.distributed as dist, ipycudaguard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional as F
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
def spread(tensor, placement=Shard(0)): return distribute_tensor(tensor, mesh, [placement])
table, scores = spread(torch.ones(4, 3), Replicate()), spread(torch.ones(4, 3))
ids, chances = spread(torch.tensor([0, 1, 2, 7])), spread(torch.tensor([0, 0, 0, torch.nan]))
collectives, found = dist.group.WORLD._get_sequence_number_for_group, []
before = collectives()
for launch in (
    lambda: F.embedding(ids, table),
    lambda: F.cross_entropy(scores, ids, reduction="none"),
    lambda: F.binary_cross_entropy(chances, chances, reduction="none"),
):
    try: launch()
    except ipycudaguard.GuardError as error:
        offender = error.report.offender
        found.append([offender.name, offender.shape, offender.examples[0].position])
during = collectives() - before
ids.full_tensor()
with open(f"{dist.get_rank()}.json", "w") as file:
    json.dump([found, during, collectives() > before], file)
dist.destroy_process_group()
"""


@pytest.mark.skipif(torch.__version__ < (2, 10), reason="its DTensor lacks `binary_cross_entropy`")
def test_checks_read_only_a_ranks_own_shard(tmp_path):
    write(tmp_path, "train.py", SHARDS)
    done = python(tmp_path, *GUARD, *torchrun(), "train.py")
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    names = ["ids.to_local()", "ids.to_local()", "chances.to_local()"]
    assert (first, second) == ([[], 0, True], [[[name, [2], [1]] for name in names], 0, True])
