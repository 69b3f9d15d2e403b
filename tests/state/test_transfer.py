"""The object graph and the change detector, with no kernel."""

import collections
import copy
import random
import types

import numpy as np
import pytest
import torch

from ipycudaguard.state.graph.lost import LostError
from sides import Worker


def changed(worker):
    return {worker.table.path(index) for index in worker.changes().updated}


def test_a_copy_keeps_aliases_and_cycles():
    shared = [1]
    shared.append((shared, {"again": shared}))
    copies = Worker({"a": shared, "b": {"k": shared}}).copies
    assert copies.a is not shared
    assert copies.a is copies.b["k"] is copies.a[1][0] is copies.a[1][1]["again"]


def test_a_copy_keeps_views_on_one_memory():
    base = torch.zeros(2, 3)
    copies = Worker({"base": base, "column": base[:, 1], "array": base.numpy()}).copies
    copies.column += 1
    assert copies.base.tolist() == copies.array.tolist() == [[0, 1, 0]] * 2
    assert not base.any()


def test_depth_needs_no_recursion():
    nested = []
    for _ in range(5000):
        nested = [nested]
    inner, depth = Worker({"nested": nested}).copies.nested, 0
    while inner:
        (inner,), depth = inner, depth + 1
    assert depth == 5000


def test_reading_changes_nothing():
    worker = Worker({"model": torch.nn.Linear(2, 2), "rows": [{"x": 1.0, "y": float("nan")}]})
    worker.copies.model(torch.ones(2))
    assert worker.changes() == ([], [])


@pytest.mark.parametrize(
    ("before", "after"), [(1, True), (1, 1.0), (0.0, -0.0), ("a", b"a"), ([], ()), ([1], [1])]
)
def test_an_equal_value_that_is_another_counts_as_a_change(before, after):
    worker = Worker({"rows": {"first": [before], "second": [before]}})
    worker.copies.rows["first"][0] = after
    assert changed(worker) == {"rows['first']"}


def test_a_write_that_pytorch_does_not_count_is_found():
    worker = Worker({"written": torch.zeros(3), "read": torch.zeros(3)})
    worker.copies.written.data.add_(1)
    assert {worker.table.root(index) for index in worker.changes().updated} == {"written"}


def test_peeking_leaves_the_marks():
    worker = Worker({"rows": [1]})
    worker.copies.rows.append(2)
    everything = list(worker.detector.signatures)
    assert worker.detector.peek(everything) == worker.changes().updated != []
    worker.detector.mark(everything)
    assert changed(worker) == set()


def test_changes_reach_the_originals_in_place():
    rows, weights = [], np.zeros(2)
    worker = Worker({"rows": rows, "weights": weights})
    worker.copies.weights += 1
    worker.copies.rows.append(worker.copies.weights)
    (new,) = worker.send_back(new={"rows": worker.copies.rows})
    assert new["rows"] is rows and rows[0] is weights and weights.tolist() == [1, 1]


def test_what_cannot_come_back_says_so_when_it_is_used():
    (arrived,) = Worker({}).send_back(batches=(n for n in range(3)))
    with pytest.raises(LostError, match="`batches`"):
        next(arrived)


def _mutate(chance, nodes):
    makers = [list, dict, collections.deque, types.SimpleNamespace, lambda: np.zeros(2)]
    nodes.append(chance.choice(makers)())
    target, item = chance.choice(nodes), chance.choice([*nodes, 0, "text"])
    if isinstance(target, np.ndarray):
        target += 1
    elif isinstance(target, list | collections.deque):
        target.insert(0, item)
    else:
        getattr(target, "__dict__", target)[chance.choice("ab")] = item


def _picture(value, numbers):
    if isinstance(value, int | str) or id(value) in numbers:
        return numbers.get(id(value), repr(value))
    numbers[id(value)] = len(numbers)
    if isinstance(value, np.ndarray):
        return value.tolist()
    members = getattr(value, "__dict__", value)
    items = members.items() if isinstance(members, dict) else enumerate(members)
    return type(value), [(key, _picture(item, numbers)) for key, item in items]


@pytest.mark.parametrize("seed", range(30))
def test_random_changes_to_a_copy_equal_the_same_changes_made_directly(seed):
    chance, nodes = random.Random(seed), []
    for _ in range(20):
        _mutate(chance, nodes)
    direct, before, worker = copy.deepcopy(nodes), list(nodes), Worker({"nodes": nodes})
    for graph in (direct, worker.copies.nodes):
        chance.seed(-seed)
        for _ in range(20):
            _mutate(chance, graph)
    worker.send_back()
    assert _picture(nodes, {}) == _picture(direct, {})
    assert all(now is then for now, then in zip(nodes, before, strict=False))
