"""A fault in a thread or a forked child tells at least as much as the assert would have."""

import pytest

import driver

SETUP = """
import threading, torch
from concurrent.futures import ThreadPoolExecutor
table, bad = torch.ones(4, 3, device=device), torch.tensor([1, 7], device=device)
def work(rows):
    return table[rows]
"""
each_way = pytest.mark.parametrize("magic", ["", "%%cudaguard --inline\n", "%%cudaguard\n"])


@pytest.fixture
def book(gpu_book):
    gpu_book.ok(SETUP)
    return gpu_book


@each_way
def test_the_report_comes_while_the_cell_still_waits(book, magic):
    cell = """thread = threading.Thread(target=work, args=[bad], name="feeder")
thread.start(); thread.join(); print("joined", flush=True)
threading.Event().wait()"""
    sent = book.send(magic + cell)
    shown = book.collect(sent, until="joined")
    book.manager.interrupt_kernel()
    assert shown.report["offender"]["seen"] == [1, 7] and not shown.stderr
    assert "It happened in the thread `feeder`." in shown.report["notes"]
    assert "interrupt the cell" in shown.report["notes"][-1]
    assert len(book.collect(sent, outcome=shown).displays) == 1


def test_generate_with_a_streamer(book):
    cell = """
        from transformers import GPT2Config, GPT2LMHeadModel
        config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50, n_positions=4)
        model = GPT2LMHeadModel(config).to(device)
        class Streamer:
            put = end = lambda *tokens: None
        options = dict(inputs=bad[None], min_new_tokens=9, max_new_tokens=9, streamer=Streamer())
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start(); thread.join()
    """
    report = book.ok(cell).report
    assert report["module"] == "model.transformer.wpe" and report["hints"][0]["name"] == "too-long"
    assert report["line"] == 8 and "Line 8 is only where" in " ".join(report["notes"])


def test_an_older_threads_fault_is_not_laid_on_the_running_cell(book):
    book.ok(
        "go = threading.Event()\nthread = threading.Thread(target=lambda: go.wait() and work(bad))"
    )
    book.ok("thread.start()")
    sent = book.send("innocent = 1\ngo.set(); thread.join()")
    book.collect(sent)
    frames = book.value("[f.function for f in __import__('ipycudaguard').last_report().stack]")
    assert "<module>" not in frames and "work" in frames


def test_the_users_own_hook_still_hears_of_it(book):
    book.ok("%cudaguard off")
    book.ok("heard = []\nthreading.excepthook = heard.append\n%config CudaGuard.protect = True")
    shown = book.ok("t = threading.Thread(target=work, args=[bad]); t.start(); t.join()")
    book.ok("%cudaguard off")
    assert book.value("threading.excepthook == heard.append, len(heard)") == (True, 1)
    book.ok("threading.excepthook = threading.__excepthook__")
    assert shown.report


def test_another_error_in_a_thread_is_printed_as_ever(book):
    book.run("work(bad)")
    shown = book.ok("t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()")
    assert "ZeroDivisionError" in shown.stderr and not shown.displays


def test_an_old_pools_fault_gets_the_line_that_asked_for_it(book):
    book.ok("pool = ThreadPoolExecutor(1)\npool.submit(int).result()")
    failed = book.run("job = pool.submit(work, bad)\nfor turn in [5]:\n    job.result()")
    assert (failed.report["line"], failed.report["loop"]) == (3, {"turn": "5"})
    assert len(failed.displays) == 1


@pytest.mark.parametrize(
    ("body", "reports"),
    [
        ("pool.submit(work, bad)", 1),
        ("list(pool.map(work, [bad] * 3))", 1),
        ("try: list(pool.map(work, [bad] * 3))\n    except RuntimeError: pass", 0),
        ("pool.submit(careful, bad)", 0),
    ],
)
def test_a_future_that_nobody_reads(book, body, reports):
    book.ok("def careful(rows):\n    try: work(rows)\n    except RuntimeError: pass")
    assert len(book.run(f"with ThreadPoolExecutor(2) as pool:\n    {body}").displays) == reports


RANKS = """
import os, torch
def train(careful):
    rank = int(os.environ["RANK"])
    table, rows = torch.ones(4, 3, device=device), torch.tensor([1, 1 + 6 * rank], device=device)
    if careful:
        try: table[rows]
        except (KeyError, torch.AcceleratorError): pass
    else:
        for step in range(3): table[rows]
def launch(careful):
    ranks = [torch.multiprocessing.get_context("fork").Process(target=hushed, args=[n, careful])
             for n in range(2)]
    for rank in ranks: rank.start()
    for rank in ranks: rank.join()
    print([rank.exitcode for rank in ranks])
"""
# A launcher that keeps its ranks' errors to itself. It stands in for a library's code.
LAUNCHER = """
def hushed(rank, careful):
    os.environ["RANK"] = str(rank)
    try: train(careful)
    except Exception: os._exit(1)
"""


def test_a_forked_rank_writes_its_fault_to_stderr():
    with driver.kernel("cuda") as book:
        book.ok(RANKS)
        book.ok(f"exec({LAUNCHER!r})")
        caught = book.ok("launch(True)")
        assert (caught.stdout, caught.stderr) == ("[0, 0]\n", "")
        lost = book.ok("try: launch(False); __import__('time').sleep(0.5)\nexcept Exception: pass")
        assert lost.stdout == "[0, 1]\n"
        for fact in ("rank 1", "Index 7 is out of range", "line 9: for step", "With step = 0"):
            assert fact in lost.stderr
        assert (lost.report["rank"], lost.report["state"], caught.report) == (1, "elsewhere", None)
        assert not book.value("torch.cuda.is_initialized()")
