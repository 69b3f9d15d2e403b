"""Kernels that last for a test file, since starting one and its template takes seconds."""

import pytest

import driver
import gpu

# Each of these takes minutes. If one started last, the other core would stand idle meanwhile.
SLOWEST = ("test_replay", "test_reliability", "test_on_cuda", "test_transparency", "test_lived_in")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOWEST)


@pytest.fixture(scope="module")
def running():
    with driver.Fleet() as fleet:
        yield fleet


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture
def book(running):
    """An emptied kernel with no GPU."""
    return running.get("cpu")


@pytest.fixture
def gpu_book(running):
    """An emptied kernel whose `device` is a GPU, real or simulated."""
    return running.get("cuda")


@pytest.fixture
def best_book(running):
    """`gpu_book` where there can be one, else `book`."""
    return running.get(gpu.best())
