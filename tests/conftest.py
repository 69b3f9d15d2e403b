"""Kernels that many test files share, since starting one and its template takes seconds."""

import contextlib
import gc

import pytest

import driver
import gpu

# The files of a group run one after another in one process, and share its kernels. So a test always
# finds the same past there, whatever else is running. The longest groups come first, or one core
# would stand idle at the end.
GROUPS = {
    "plain and guarded": (
        "acceptance/",
        "session/test_full_card",
        "session/test_main_job",
        "state/",
    ),
    # The first of these start the template again and again, which is quickest with few imports.
    "worker": (
        "session/test_true_statements",
        "session/test_typing",
        "session/test_no_loss",
        "session/",
    ),
    "protection": (
        "protection/",
        "children/test_in_cells",
        "extend/",
        "diagnose/test_n",
        "diagnose/test_or",
    ),
    "browser": ("browser/",),
}
STARTS = {start: name for name, starts in GROUPS.items() for start in starts}


def _start(node):
    """The entry of `STARTS` that the node's file comes under, or else the file."""
    file = node.nodeid.partition("::")[0].removeprefix("tests/")
    return next((start for start in STARTS if file.startswith(start)), file)


def _group(node):
    return STARTS.get(_start(node), _start(node))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    order = {start: place for place, start in enumerate(STARTS)}
    items.sort(key=lambda item: order.get(_start(item), len(order)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))


class Group(contextlib.ExitStack):
    """What the files of one group share. It ends when a file of another group begins."""

    def __init__(self):
        super().__init__()
        self.name, self._made = None, {}

    def once(self, context):
        """Enter `context()` at the first call, and give its value at each."""
        if context not in self._made:
            self._made[context] = self.enter_context(context())
            self.callback(self._made.pop, context)
        return self._made[context]


@pytest.fixture(scope="session")
def _latest_group():
    with Group() as latest:
        yield latest


@pytest.fixture(scope="module", autouse=True)
def group(request, _latest_group):
    if _latest_group.name != _group(request.node):
        _latest_group.close()
        _latest_group.name = _group(request.node)
    return _latest_group


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each `%reset` in this process collects garbage, and would look at every library's objects."""
    if len(gc.get_objects()) > 100_000:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="module")
def running(group):
    yield (fleet := group.once(driver.Fleet))
    fleet.end_file()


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
