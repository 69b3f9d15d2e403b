"""Plain data that crosses in batches keeps its identity, its sharing and its changes."""

import copy
import random
import types

import numpy as np
import pytest

import sides
from ipycudaguard.proxy.tables import KernelTable
from ipycudaguard.state.graph import batching, footprint
from ipycudaguard.state.graph.transfer import pack
from sides import Worker

ATOMS = [0, 1, True, 1.0, -0.0, 0.0, None, "a", b"a", 10**30, float("nan")]


def rows(count=100):
    return [{"n": n, "ids": [n, n + 1], "span": (n, [n])} for n in range(count)]


def changed(worker):
    return {worker.table.path(index) for index in worker.changes().updated}


def test_rows_need_no_records_of_their_own():
    worker = Worker({"rows": rows()})
    assert worker.copies.rows == rows()
    assert changed(worker) == set()
    # A row at the address of a module's dead global gets a record, so the count may vary a little.
    assert len(worker.table.plain.objects) > 300 and len(worker.table.objects) < 100


def test_only_the_changed_row_comes_back():
    data = rows()
    worker = Worker({"rows": data})
    worker.copies.rows[7]["n"] = True
    data[8]["n"] = "the kernel's own"
    assert changed(worker) == {"rows[7]"}
    worker.send_back()
    assert (data[7]["n"] is True, data[8]["n"]) == (True, "the kernel's own")


def test_sorted_and_picked_rows_are_the_kernels_own():
    data = rows()
    before, worker = list(data), Worker({"rows": data})
    worker.copies.rows.reverse()
    half, ids = worker.send_back(half=worker.copies.rows[:50], ids=worker.copies.rows[0]["ids"])
    assert all(a is b for a, b in zip(data, before[::-1], strict=True))
    assert half[49] is before[50] and ids is before[99]["ids"]


def test_an_equal_list_in_the_place_of_another_is_a_change():
    data = rows()
    old, worker = data[3]["ids"], Worker({"rows": data})
    worker.copies.rows[3]["ids"] = [3, 4]
    worker.send_back()
    assert data[3]["ids"] == old and data[3]["ids"] is not old


def test_a_key_that_is_the_id_of_a_row_follows_it():
    data = rows()
    copies = Worker({"rows": data, "seen": [{id(row): row["n"]} for row in data]}).copies
    assert [seen[id(row)] for row, seen in zip(copies.rows, copies.seen, strict=True)] == [
        *range(100)
    ]


def test_a_librarys_container_in_a_row_is_still_the_librarys():
    copies = Worker({"rows": [[n, np.typecodes, np.__all__] for n in range(50)]}).copies
    assert copies.rows[49][1] is np.typecodes and copies.rows[0][2] is np.__all__


def test_rows_that_share_a_variable_are_batched_all_the_same():
    labels = ["cat", "dog"]
    worker = Worker({"labels": labels, "rows": [{"of": labels} for _ in range(50)]})
    assert worker.copies.rows[49]["of"] is worker.copies.labels
    assert len(worker.table.plain.objects) > 40


def test_new_rows_go_back_in_batches():
    worker = Worker({})
    assert worker.send_back(made=rows()) == [rows()]
    assert len(worker.kernel.plain.objects) > 300


def test_deep_rows_need_no_recursion():
    chains = [[] for _ in range(40)]
    for _ in range(2000):
        chains[0] = [chains[0]]
    inner, depth = Worker({"chains": chains}).copies.chains[0], 0
    while inner:
        (inner,), depth = inner, depth + 1
    assert depth == 2000


def _mutate(chance, nodes, impure):
    def pick():
        return chance.choice(nodes if nodes and chance.random() < 0.3 else ATOMS)

    makers = [
        lambda: [pick() for _ in range(chance.choice([0, 1, 2, 9]))],
        lambda: (pick(), pick()),
        lambda: {"a": pick(), "b": pick()},
        lambda: {chance.choice([1, True, "a", (1, ("k",))]): pick()},
        dict,
    ]
    nodes.append(types.SimpleNamespace() if chance.random() < impure else chance.choice(makers)())
    target = chance.choice(nodes)
    if type(target) is list:
        chance.choice([lambda: target.append(pick()), target.reverse, target.clear])()
    elif type(target) is not tuple:
        members = getattr(target, "__dict__", target)
        members["a"] = members.pop("a", None) if chance.random() < 0.5 else pick()


def _picture(roots):
    """Flat, and with each container's number, so that it shows sharing and cycles."""
    numbers, queue, lines = {}, [], []

    def name(value):
        if type(value) not in (list, tuple, dict, types.SimpleNamespace):
            return repr(value)
        if id(value) not in numbers:
            numbers[id(value)] = len(queue)
            queue.append(value)
        return numbers[id(value)]

    name(roots)
    for value in queue:
        members = getattr(value, "__dict__", value)
        items = members.items() if type(members) is dict else enumerate(members)
        lines.append((type(value), [(repr(key), name(item)) for key, item in items]))
    return lines


@pytest.mark.parametrize("seed", range(120))
def test_random_changes_equal_the_same_changes_made_directly(seed, monkeypatch):
    chance, nodes = random.Random(seed), []
    monkeypatch.setattr(batching, "FEWEST", chance.choice([2, 5, 32]))
    monkeypatch.setattr(batching, "_MOST", chance.choice([3, 4096]))
    impure = chance.choice([0, 0.03, 0.2])
    for _ in range(120):
        _mutate(chance, nodes, impure)
    graph = [nodes, chance.sample(nodes, 60)]
    direct, worker = copy.deepcopy(graph), Worker({"some": graph[1]})
    assert _picture(worker.copies.some) == _picture(graph[1])
    assert worker.changes() == ([], [])
    for some in (direct[1], worker.copies.some):
        chance.seed(-seed)
        for _ in range(60):
            _mutate(chance, some, impure)
    worker.send_back()
    assert _picture(graph) == _picture(direct)


def test_rows_far_apart_share_one_long_text_and_one_nan():
    text, nan = "x" * 1000, float("nan")
    worker = Worker({"texts": [[text] for _ in range(9000)], "nans": [[nan] for _ in range(9000)]})
    assert worker.copies.texts[0][0] is worker.copies.texts[-1][0]
    assert worker.copies.nans[0] == worker.copies.nans[-1]


@pytest.mark.parametrize("make", [str, lambda n: [n]])
@pytest.mark.parametrize("change", ["data[-1] = True", "data.pop()", "data.reverse()", "pass"])
def test_a_long_list_shows_each_change(make, change):
    data, expected = [make(n) for n in range(5000)], [make(n) for n in range(5000)]
    worker = Worker({"data": data})
    for changing in (worker.copies.data, expected):
        exec(change, {"data": changing})
    assert changed(worker) == ({"data"} if change != "pass" else set())
    worker.send_back()
    assert data == expected


def test_the_footprint_counts_objects_and_texts_by_variable():
    table, boxes = KernelTable(sides.resolver()), [types.SimpleNamespace() for _ in range(1000)]
    values = {"boxes": boxes, "rows": rows(1000), "text": ["x" * 10**6], "small": 1}
    sizes = footprint.by_variable(table, pack(table, values.items(), sides.blob_file()))
    assert sizes["boxes"] > 1000 * footprint.PER_RECORD > sizes["rows"] > 4000 * 100
    assert sizes["text"] > 2 * 10**6 and sizes["small"] == 0
