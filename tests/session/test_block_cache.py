"""The worker keeps unchanged host tensors between cells, and never serves a stale one."""

import psutil
import pytest

MAKERS = {
    "tensor": "import torch; data = torch.zeros(1 << 24)",
    "array": "import numpy as np; data = np.zeros(1 << 23)",
}
SIZE = 64 << 20


@pytest.fixture(params=MAKERS)
def cached(request, book):
    book.ok(MAKERS[request.param])
    book.ok("%%cudaguard\ndata.sum()")
    return book


def written(book, cell):
    """How many blocks' worth the kernel writes to run this cell."""
    kernel = psutil.Process(book.pid)
    before = kernel.io_counters().write_chars
    book.ok(f"%%cudaguard\n{cell}")
    return round((kernel.io_counters().write_chars - before) / SIZE)


def total(book):
    return float(book.ok("%%cudaguard\nprint(float(data.sum()))").stdout)


def test_unchanged_bytes_move_once(cached):
    cached.ok("other = 1")
    cached.ok("%%cudaguard\nother = 2")
    assert written(cached, "data.sum()") == 0
    cached.ok("data[5] = 1")
    assert [written(cached, "data.sum()") for _ in range(2)] == [1, 0]


def test_a_change_on_either_side_is_seen(cached):
    cached.ok("(data.data if hasattr(data, 'grad') else data)[-1] = 1")
    assert total(cached) == 1
    cached.ok("%%cudaguard\ndata[0] = 2")
    cached.ok("data[0] = 0")
    assert total(cached) == 1
    assert cached.run("%%cudaguard\ndata[0] = 7; __import__('os').abort()").report
    assert total(cached) == 1


def test_a_copy_that_something_in_the_worker_still_holds_is_not_reused(cached):
    cached.ok("%%cudaguard\nimport ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(data))")
    assert written(cached, "data.sum()") == 1


def test_deleting_frees_the_workers_copy(cached):
    worker = psutil.Process(cached.worker_pid())
    before = worker.memory_info().rss
    assert "Cached     67" in cached.ok("%cudaguard").stdout
    cached.ok("del data")
    assert cached.worker_pid() == worker.pid
    assert before - worker.memory_info().rss > 0.9 * SIZE


def test_nothing_is_kept_beyond_the_budget(cached):
    cached.ok("%config CudaGuard.cache = 0.0001")
    try:
        assert [written(cached, "data.sum()") for _ in range(2)] == [1, 1]
    finally:
        cached.ok("%config CudaGuard.cache = 0.25")


def test_an_array_can_still_be_resized_and_reshaped(book):
    book.ok(MAKERS["array"])
    book.ok("%%cudaguard\ndata.sum();")
    book.ok("data.resize((2, 1 << 22))")
    assert book.ok("%%cudaguard\nprint(data.shape)").stdout == "(2, 4194304)\n"
    book.ok("data.resize(10, refcheck=False)")  # A weak reference would bar even this.
