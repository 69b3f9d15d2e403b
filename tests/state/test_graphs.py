"""Random object graphs with aliases, cycles and views, randomly mutated, guarded and plain."""

import pytest

import gpu
from ipycudaguard.state.graph.encode import canonical

LIBRARY = """
import collections, random, numpy as np, torch
class Box: pass
class Slotted: __slots__ = ("a", "b")

def grow(chance, nodes):
    atoms = [0, -0.0, True, "s", None]
    pick = lambda: chance.choice(nodes if nodes and chance.random() < 0.8 else atoms)
    arrays = [n for n in nodes if isinstance(n, (torch.Tensor, np.ndarray)) and len(n) > 1]
    makers = [
        lambda: [pick(), pick()], lambda: (pick(), pick()), lambda: {"k": pick()}, Box, Slotted,
        lambda: collections.OrderedDict(k=pick()), lambda: collections.deque([pick()], 3),
        lambda: torch.arange(12.0, device=chance.choice(["cpu", device])).reshape(3, 4),
        lambda: np.arange(12.0).reshape(4, 3),
    ]
    if arrays:
        of = chance.choice(arrays)
        makers += [lambda: of[1:], lambda: of[::2], lambda: of.swapaxes(0, 1), lambda: of[:, :2]]
        if not torch.is_tensor(of): makers += [lambda: torch.from_numpy(of)] * 2
        elif of.is_cpu: makers += [of.numpy] * 2
    nodes.append(chance.choice(makers)())
    return pick

def mutate(chance, nodes):
    pick = grow(chance, nodes)
    target = chance.choice(nodes)
    if isinstance(target, (torch.Tensor, np.ndarray)): target += chance.randint(1, 9)
    elif isinstance(target, (list, collections.deque)): target.append(pick()); target.reverse()
    elif isinstance(target, dict): target.pop("k", None); target[chance.choice("kxy")] = pick()
    elif isinstance(target, Slotted) and hasattr(target, "a"): del target.a
    elif not isinstance(target, tuple): setattr(target, chance.choice("ab"), pick())

def picture(value, numbers):
    if type(value) in (int, float, bool, str, type(None)): return repr(value)
    if id(value) in numbers: return numbers[id(value)]
    numbers[id(value)] = len(numbers)
    if torch.is_tensor(value): return value.tolist(), value.stride(), str(value.device)
    if isinstance(value, np.ndarray): return value.tolist(), value.strides
    if isinstance(value, (Box, Slotted)): items = [(n, getattr(value, n, "unset")) for n in "ab"]
    else: items = value.items() if isinstance(value, dict) else enumerate(value)
    return type(value).__name__, [(key, picture(item, numbers)) for key, item in items]
"""
BUILD = """
everything, graphs, chance = [], [], random.Random({seed})
for _ in range(12):
    nodes = []
    for _ in range(25): mutate(chance, nodes)
    everything.append(nodes); graphs.append(chance.sample(nodes, 10))
"""
MUTATE = "for nodes in graphs:\n    for _ in range(12): mutate(chance, nodes)"
# The last writes show which tensors and arrays share memory.
AFTER = f"{MUTATE}\nfor pair in zip(everything, graphs): print(picture(pair, {{}}))"


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_end_up_the_same(running, seed):
    before = [LIBRARY, BUILD.format(seed=seed)]
    plain, guarded = running.both(gpu.best(), before, [MUTATE, MUTATE], AFTER)
    assert not any(outcome.error for outcome in (*plain, *guarded))
    assert [note for outcome in guarded for note in outcome.notes] == []
    assert guarded[-1].stdout.splitlines() == plain[-1].stdout.splitlines()


def test_a_change_is_found_beside_a_string_of_2_gib():
    # Untouched zero pages cost nothing here, while moving them would take half a minute.
    huge = bytes(2**31)
    first, again, other, longer = (
        canonical(graph)
        for graph in (
            [{"raw": huge}, 1],
            [{"raw": bytes(2**31)}, 1],
            [{"raw": huge}, True],
            [{"raw": bytes(2**31 + 1)}, 1],
        )
    )
    assert first == again
    assert len({first, other, longer}) == 3


def test_rows_keep_keys_that_are_equal_but_not_the_same(running):
    rows = "rows = [{key: n} for n, key in enumerate(['a', 'a', 1, True, 1.0, 0.0, -0.0, 'a'])]"
    cells = ["print(rows); made = [dict(row) for row in rows]; rows[1]['b'] = 2"]
    running.assert_same("cpu", [rows], cells, "print(rows, made)")


def test_only_a_key_that_is_an_id_follows_its_object(running):
    before = ["row = [1]; near = id(row) + 8; seen = {id(row): 'row', near: 'near'}"]
    show = "print(seen.get(id(row)), seen.get(near), len(seen))"
    running.assert_same("cpu", before, [f"{show}; seen[near] += '!'"], show)
