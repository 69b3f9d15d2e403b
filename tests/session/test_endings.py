"""What becomes of the work, for each way in which a cell can end."""

import pytest

SETUP = """
import ctypes, os, signal, time, torch
weights, log, bad = torch.zeros(3, device=device), [], torch.tensor([9], device=device)
torch.manual_seed(0)
owners = [torch, torch.cuda] if device == "cuda" else [torch]
streams = lambda: [owner.get_rng_state().tolist() for owner in owners]
before = streams()
"""
WORK = "%%cudaguard{}\nweights += 1; log.append(1); fresh = torch.rand(1, device=device)\n"
STATE = "weights.tolist(), log, 'fresh' in globals(), streams() == before"
OLD, NEW = ([0, 0, 0], [], False, True), ([1, 1, 1], [1], True, False)


@pytest.fixture
def book(best_book):
    best_book.ok(SETUP)
    return best_book


def test_the_worker_stays_warm_until_a_fault(book):
    warm = book.worker_pid()
    book.run("%%cudaguard\n1 / 0")
    assert book.worker_pid() == warm != book.pid
    book.run("%%cudaguard\nweights[bad]")
    assert book.worker_pid() != warm


def test_a_crash_has_the_signal_the_stack_and_the_message(book):
    book.ok("""
        def release():
            block = ctypes.create_string_buffer(256)
            ctypes.CDLL(None).free(ctypes.c_void_p(ctypes.addressof(block) + 65))
    """)
    report = book.run(WORK.format("") + "release()").report
    assert (report["kind"], report["signal"], report["line"]) == ("crash", "SIGABRT", 3)
    assert "invalid pointer" in report["message"]
    assert [frame["function"] for frame in report["stack"]] == ["<module>", "release"]
    assert book.value(STATE) == OLD
    assert "was lost" in book.run("%cudaguard keep").error


@pytest.mark.parametrize("wait", ["time.sleep(600)", "await asyncio.sleep(600)", "input()"])
def test_one_interrupt_keeps_the_work(book, wait):
    sent = book.send(WORK.format("") + f"import asyncio; print('now')\n{wait}", stdin=True)
    book.collect(sent, until="now")
    if wait == "input()":
        book.client.get_stdin_msg(timeout=60)
    book.manager.interrupt_kernel()
    assert book.collect(sent).error.startswith("KeyboardInterrupt")
    assert book.value(STATE) == NEW


def test_a_second_interrupt_rolls_back(book):
    stubborn = """
while True:
    try:
        print('ready'); time.sleep(600)
    except KeyboardInterrupt:
        print('ignored')
"""
    sent = book.send(WORK.format("") + stubborn)
    for cue in ("ready", "ignored"):
        book.collect(sent, until=cue)
        book.manager.interrupt_kernel()
    report = book.collect(sent).report
    assert (report["kind"], report["state"]) == ("timeout", "rolled_back")
    assert "interrupted twice" in report["headline"]
    assert book.value(STATE) == OLD


def test_a_timeout_names_the_line(book):
    report = book.run(WORK.format(" --timeout 1.5") + "ctypes.CDLL(None).sleep(600)").report
    assert (report["kind"], report["line"]) == ("timeout", 3)
    assert book.value(STATE) == OLD


def test_keep_adopts_the_work_before_a_check(book):
    book.run(WORK.format("") + "weights[bad]")
    assert book.value(STATE) == OLD
    book.ok("unrelated = weights.sum()")
    book.ok("%%cudaguard\nother = 2")
    assert "`fresh`, `log`, `weights`" in book.ok("%cudaguard keep").displays[0]["text/plain"]
    assert book.value(STATE) == NEW
    assert "has been kept" in book.run("%cudaguard keep").error


@pytest.mark.parametrize(
    ("change", "name"),
    [("weights.data[0] = 5", "weights"), ("log.append(7)", "log"), ("fresh = 3", "fresh")],
)
def test_keep_refuses_to_overwrite_later_changes(book, change, name):
    book.run(WORK.format("") + "weights[bad]")
    book.ok(change)
    changed = book.value(STATE)
    for _ in range(2):
        assert f"changed `{name}`, and so has the kernel" in book.run("%cudaguard keep").error
    assert book.value(STATE) == changed
    book.ok("%cudaguard keep --force")
    assert book.value(STATE) == NEW


def test_shelved_work_does_not_keep_a_deleted_variable_alive(book):
    book.ok("import weakref\nwatch = weakref.ref(weights)")
    book.run(WORK.format("") + "weights[bad]")
    book.ok("del weights")
    assert book.value("watch() is None")
    assert "`weights` was deleted" in book.run("%cudaguard keep").error


def test_what_cannot_come_back_costs_one_line(book):
    outcome = book.ok("""
        %%cudaguard
        from tqdm import tqdm
        with open(os.devnull) as closed: pass
        for _ in (bar := tqdm(range(2), disable=True)): pass
        results = {"score": 3, "stream": (n for n in range(3)), "again": (n for n in range(3))}
    """)
    (note,) = outcome.notes
    assert "`results['stream']`" in note
    assert book.value("results['score'], closed.closed") == (3, True)
    assert "`results['again']`" in book.run("next(results['again'])").error


def test_a_report_says_what_the_kernel_did_for_the_cell(book):
    book.ok("numbers = (n for n in range(5))")
    report = book.run(WORK.format("") + "next(numbers)\nweights[bad]").report
    assert any("Not rolled back" in note and "`numbers`" in note for note in report["notes"])
    assert book.value(STATE) == OLD
    assert book.value("next(numbers)") == 1


def test_logging_a_tensor_in_the_kernel_does_not_commit_it(book):
    book.ok("from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)")
    failed = book.run(
        WORK.format("") + "print(pool.submit(sum, weights).result().item())\nweights[bad]"
    )
    assert failed.stdout == "3.0\n"
    assert book.value(STATE) == OLD
