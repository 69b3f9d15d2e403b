"""Replays of a failed cell, on the GPU where there can be one."""

import shutil

import pytest

import gpu

SETUP = """
import ctypes, torch
torch.manual_seed(1)
table, steps = torch.nn.Embedding(50, 2).to(device), []
"""
UNLUCKY = """%%cudaguard
for step in range(1000):
    steps.append(step)
    table(torch.randint(0, 51, (2,), device=device))
"""


@pytest.fixture
def book(best_book):
    best_book.ok(SETUP)
    return best_book


def notice(outcome):
    return outcome.displays[-1]["text/plain"]


def test_there_must_be_a_failure(running):
    assert "nothing to replay" in running.get("cpu", "fresh").run("%cudaguard replay").error


def test_the_same_batch_fails_again(book):
    first = book.run(UNLUCKY).report
    book.ok("torch.rand(3, device=device); torch.rand(3); unrelated = 1")
    again = book.run("%cudaguard replay").report
    assert again["replay"] == {"mode": "plain", "verdict": "reproduced"}
    assert (again["loop"], again["line"]) == (first["loop"], 4)
    assert any("same variables and random streams" in note for note in again["notes"])
    assert book.value("steps") == []


def test_changed_variables_are_used_and_a_pass_commits(book):
    book.run(UNLUCKY.replace("1000", "200"))
    book.ok("table = torch.nn.Embedding(51, 2).to(device)")
    passed = book.ok("%cudaguard replay")
    assert "Not reproduced" in notice(passed)
    assert "have changed since" in notice(passed)
    assert book.value("len(steps)") == 200


def test_a_different_failure_is_called_so(book):
    book.run(UNLUCKY)
    book.ok("steps = None")
    report = book.run("%cudaguard replay").report
    assert (report["kind"], report["replay"]["verdict"]) == ("error", "a different failure")


@pytest.mark.parametrize("mode", ["trace", "cpu"])
def test_diagnostic_replays_never_commit(book, mode):
    book.run(UNLUCKY.replace("1000", "200"))
    book.ok("table = torch.nn.Embedding(51, 2).to(device)")
    assert "Nothing was changed" in notice(book.ok(f"%cudaguard replay --{mode}"))
    assert book.value("steps") == []


def test_a_trace_finds_the_origin(book):
    book.ok(
        "def embed(n):\n    places = torch.arange(n, device=device)\n    return table(places[None])"
    )
    book.run("%%cudaguard\nfor n in (10, 60):\n    embed(n)")
    origin = book.run("%cudaguard replay --trace").report["trace"][0]
    assert "arange" in origin["op"]
    assert "torch.arange(n" in origin["frame"]["source"]


@pytest.mark.parametrize("asserts", [True, False])
def test_a_trace_reads_an_unknown_kernels_operands(book, asserts):
    if gpu.real() or gpu.best() == "cpu":
        pytest.skip("the simulated GPU's `lookup` stands for a third party's kernel")
    failed = book.run(f"""
        %%cudaguard
        for step in range(9):
            rows = torch.arange(3, device=device) + 10 * step
            torch.ops.simcuda.lookup(table.weight.detach(), rows, asserts={asserts})
    """)
    assert failed.report["kind"] == "device"
    report = book.run("%cudaguard replay --trace").report
    assert report["replay"] == {"mode": "trace", "verdict": "reproduced"}
    assert (report["loop"], bool(report["asserts"])) == ({"step": "5"}, asserts)
    assert ([3], [50, 52]) in [(t["shape"], t["seen"]) for t in report["tensors"]]


def test_cpu_maps_the_state_and_every_request(book):
    gpu.require()
    cell = "ids = torch.tensor([3, 50]).cuda().to('cuda:0')\nprint(ids.device, table.weight.device)"
    book.run(f"%%cudaguard --no-checks\n{cell}\ntable(ids)")
    replayed = book.run("%cudaguard replay --cpu")
    assert replayed.stdout == "cpu cpu\n"
    assert replayed.report["offender"]["seen"] == [3, 50]
    assert replayed.report["replay"] == {"mode": "cpu", "verdict": "reproduced"}


@pytest.mark.parametrize(
    ("choice", "device"),
    [("'cuda'", "cpu"), ("'cuda:0'", "cpu"), ("'meta'", "meta"), ("None", "cpu")],
)
def test_cpu_maps_the_default_device(book, choice, device):
    if "cuda" in choice:
        gpu.require()
    cell = f"torch.set_default_device({choice})\nprint(torch.ones(1).device, flush=True)"
    book.run(f"%%cudaguard\n{cell}\nctypes.string_at(0)")
    assert book.run("%cudaguard replay --cpu").stdout == f"{device}\n"


def test_a_rolled_back_default_device_is_forgotten(book):
    book.ok("bad = torch.tensor([50], device=device)")
    failed = book.run("%%cudaguard\ntorch.set_default_device('meta')\ntable(bad)")
    assert failed.report["state"] == "rolled_back"
    assert book.ok("%%cudaguard\ntorch.get_default_device().type").result == "'cpu'"


def test_an_ordinary_error_of_a_plain_cell_gets_shapes(book):
    book.run("\nx = torch.ones(3, 5, device=device)\ny = x @ table.weight")
    report = book.run("%cudaguard replay").report
    assert (report["kind"], report["line"]) == ("mismatch", 2)
    assert report["replay"]["verdict"] == "reproduced"
    assert {t["name"]: t["shape"] for t in report["tensors"]} == {
        "x": [3, 5],
        "table.weight": [50, 2],
    }
    assert any("today's" in note for note in report["notes"])


def test_the_buttons_request_replays_without_editing_the_source(book):
    cell = "steps.append(1)\nassert len(steps) > 1, 'too few'\n'passed'"
    book.run(cell)
    passed = book.ok(cell, metadata={"ipycudaguard": {"replay": "plain"}})
    assert (passed.result, book.value("steps, In[-2]")) == ("'passed'", ([1, 1], cell))


def test_a_missing_sanitizer_says_how_to_get_it(book):
    book.run("%%cudaguard\nctypes.string_at(0)")
    book.ok("import os\npath, os.environ['PATH'] = os.environ['PATH'], ''")
    refused = book.run("%cudaguard replay --sanitizer")
    book.ok("os.environ['PATH'] = path")
    assert "valgrind" in refused.error
    assert "install" in refused.error


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
def test_valgrind_finds_a_double_free(running):
    book = running.get("cpu", "fresh")
    failed = book.run("""
        %%cudaguard
        import ctypes
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        block = ctypes.c_void_p(libc.malloc(600))
        libc.free(block); libc.free(block)
    """)
    assert failed.report["signal"] == "SIGABRT"
    # Noting a stack at each allocation would add a minute to the import of torch.
    book.ok("import os; os.environ['VALGRIND_OPTS'] = '--keep-stacktraces=none'")
    report = book.run("%cudaguard replay --sanitizer").report
    assert report["replay"] == {"mode": "sanitizer", "verdict": "reproduced"}
    assert "Invalid free" in f"{report['headline']} {report['message']}"
    assert book.ok("%%cudaguard\n1 + 1").result == "2"


def test_a_crash_inside_an_op_shows_its_operands(book):
    pytest.importorskip("torchvision")
    book.ok("""
        import torch, torchvision
        features, boxes = torch.ones(1, 2, 8, 8), torch.tensor([[0, 1, 1, 4, 4.0]] * 2)
        boxes[1, 1] = torch.nan
    """)
    crashed = book.run("%%cudaguard\ntorchvision.ops.roi_align(features, boxes, 2, 1, 2)").report
    traced = book.run("%cudaguard replay --trace").report
    assert crashed["kind"] == traced["kind"] == "crash" and "roi_align" in traced["op"]
    assert {"features", "boxes"} <= {operand["name"] for operand in traced["tensors"]}
    assert [hint["name"] for hint in traced["hints"]] == ["nan-operand"]


def test_a_trace_says_where_it_left_the_cell(gpu_book):
    gpu_book.ok("import torch\nscores = torch.ones(3, device=device)")
    gpu_book.ok("scores = (scores - 1) / 0")
    gpu_book.run("scores.sigmoid().bernoulli()")
    said = " ".join(
        step["text"] for step in gpu_book.run("%cudaguard replay --trace").report["trace"]
    )
    assert "(scores - 1) / 0" in said and "The trail ends there" in said
