"""The offender in the user's terms: name, shape, positions, module, loop and source."""

import itertools
import json
import random

import numpy as np
import pytest
import torch

from diagnose import forks
from diagnose.cells import cpu_only, fault
from ipycudaguard.diagnose import values
from ipycudaguard.rules import reading, requirement

SETUP = """
from collections import UserDict, namedtuple
from types import SimpleNamespace
ids = torch.zeros(3, 4, dtype=torch.int64, device=device)
ids[2, 1] = 9
embed, scores = nn.Embedding(5, 2).to(device), torch.ones(12, 5, device=device)
"""


@pytest.mark.parametrize(
    ("cell", "name", "shape", "position"),
    [
        ("embed(ids)", "ids", [3, 4], [2, 1]),
        ("F.cross_entropy(scores, ids.view(-1))", "ids", [3, 4], [2, 1]),
        ("b = UserDict(labels=ids); embed(b['labels'].flatten())", 'b["labels"]', [3, 4], [2, 1]),
        ("b = [SimpleNamespace(y=ids)]; embed(b[0].y)", "b[0].y", [3, 4], [2, 1]),
        ("b = namedtuple('B', 'x y')(1, ids); embed(b.y)", "b.y", [3, 4], [2, 1]),
        ("host = ids.cpu().int(); embed(host.to(device).long())", "host.long()", [3, 4], [2, 1]),
        ("embed(ids[1:, :2])", "ids[1:, :2]", [2, 2], [1, 1]),
        ("embed(ids[2])", "ids[2]", [4], [1]),
        ("embed(ids.T)", "ids.T", [4, 3], [1, 2]),
        ("embed(ids[..., None])", "ids.unsqueeze(-1)", [3, 4, 1], [2, 1, 0]),
        ("embed(ids.expand(2, 3, 4))", "ids.unsqueeze(0).expand(2, 3, 4)", [2, 3, 4], [0, 2, 1]),
        ("embed(ids[:, 1:].contiguous().view(-1))", "ids[..., 1:]", [3, 3], [2, 0]),
        (
            "F.cross_entropy(scores, F.pad(ids, (0, 1), value=-100)[:, 1:].flatten())",
            "ids",
            [3, 4],
            [2, 1],
        ),
        ("a = ids.cpu().numpy().copy(); embed(tensor(a))", "a", [3, 4], [2, 1]),
        ("embed(ids * 2)", None, [3, 4], [2, 1]),
        ("one = ids[2, 1].clone(); embed(one)", "one", [], []),
    ],
)
def test_the_tensor_as_the_user_holds_it(cell, name, shape, position):
    offender = fault(cell, SETUP).offender
    assert (offender.name, offender.shape, offender.examples[0].position) == (name, shape, position)


def test_an_equal_tensor_that_the_line_never_names_is_not_blamed():
    assert (
        fault(
            "embed(torch.full((1,), 9, device=device))", SETUP + "other = tensor([9])"
        ).offender.name
        is None
    )


@pytest.mark.parametrize(
    ("cell", "module"),
    [
        ("nets = {'a': nn.Sequential(embed)}; del embed; nets['a'](ids)", 'nets["a"].0'),
        ("trainer = SimpleNamespace(net=embed); del embed; trainer.net(ids)", "trainer.net"),
        ("alias = embed; alias(ids)", "alias"),
        ("nn.Embedding(5, 2).to(device)(ids)", None),
    ],
)
def test_the_modules_path(cell, module):
    assert fault(cell, SETUP).module == module


def test_a_tied_weight_is_named_after_the_module_that_is_running():
    setup = """
net = nn.ModuleDict({"head": nn.Linear(2, 5), "body": nn.Sequential(embed)})
net.head.weight = embed.weight
del embed
"""
    report = fault("net.body(ids)", SETUP + setup)
    assert "for `net.body.0`," in report.headline and report.tensors[0].name == "net.body.0.weight"


def test_only_the_enclosing_loops_count():
    cell = """
        for done in range(2):
            pass
        def train(epoch):
            step = 0
            while step < 9:
                [embed(ids) for part in ("a", "b") if (epoch, step, part) == (2, 7, "b")]
                step += 1
        for epoch, _ in zip(np.arange(5), "abcde"):
            train(epoch)
    """
    report = fault(cell, SETUP)
    assert report.line == 7
    assert report.loop == {"epoch": "2", "step": "7", "part": "'b'"}


def test_the_span_counts_characters_and_covers_several_lines():
    report = fault("é = 'ü'; out = embed(\n    ids\n).sum()", SETUP)
    marked = [line.text[slice(*line.span)] for line in report.source]
    assert marked == ["embed(", "ids", ")"] and report.source[0].number == report.line == 2


def test_no_code_of_the_users_runs_in_the_search():
    setup = """
calls = []
class Trap:
    def __getattribute__(self, name): calls.append(name); raise KeyError(name)
    def __repr__(self): calls.append("repr")
class Batch(dict):
    def items(self): calls.append("items")
trap, cycle, batch = Trap(), [], Batch(x=ids)
cycle.append(cycle)
"""
    cell = """
        try:
         for item in [trap]:
          embed(ids)
        except IndexError as e:
         e.report
         assert not calls
         raise
    """
    assert fault(cell, SETUP + setup).offender.name == "ids"


def test_a_deep_stack_is_cut_and_says_so():
    report = fault("down = lambda n: down(n - 1) if n else embed(ids)\ndown(400)", SETUP)
    assert len(report.stack) == 120 and "leaves out" in report.notes[0]


@cpu_only
def test_descriptions_agree_with_numpy_across_chunks(monkeypatch):
    monkeypatch.setattr(requirement, "CHUNK", 7)
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        shape = rng.choices(range(1, 13), k=rng.randint(1, 3))
        tensor = torch.randint(-3, 12, shape).transpose(0, -1)
        wanted = requirement.Requirement("x", tensor, 0, 9, "", exempt=rng.choice([None, -1]))
        array = tensor.numpy()
        used = array != wanted.exempt
        bad = used & ((array < 0) | (array > 9))
        assert (reading.first_broken([wanted]) is not None) == bad.any()
        found = values.describe(wanted, None, "cpu")
        assert found.bad_count == bad.sum()
        assert found.seen == ([array[used].min(), array[used].max()] if used.any() else None)
        places = {value: np.argwhere(bad & (array == value)).tolist() for value in set(array[bad])}
        rarest = sorted(places.values(), key=lambda positions: (len(positions), positions))
        images = itertools.groupby(np.argwhere(bad).tolist(), lambda place: place[0])
        firsts = [next(places) for _, places in images] if len(shape) > 2 else []
        in_order = [p[0] for p in rarest] + firsts + [place for p in rarest for place in p[1:]]
        in_order = list(map(list, dict.fromkeys(map(tuple, in_order))))
        assert [e.position for e in found.examples] == in_order[:32]
        assert found.histogram.counts == np.bincount(array[used & ~bad], minlength=10).tolist()
        for example in found.examples:
            offset = [0, *np.subtract(example.position, example.window.origin)][-2:]
            assert example.window.values[offset[0]][offset[1]] == example.value
            assert example.window.bad[offset[0]][offset[1]]


@cpu_only
def test_a_hundred_million_bad_values_take_bounded_memory():
    program = """
        import json, resource, torch
        from ipycudaguard.diagnose.checking import checking
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        ids = torch.arange(10**8, dtype=torch.int32).view(10**4, 10**4).T
        before = peak()
        try:
            with checking():
                torch.nn.functional.embedding(ids, torch.ones(10, 1))
        except IndexError as error:
            print(json.dumps([peak() - before, error.report.to_json()]))
    """
    megabytes, report = forks.output(program, "cpu")
    assert report["offender"]["bad_count"] == 10**8 - 10
    assert report["offender"]["seen"] == [0, 10**8 - 1]
    assert megabytes < 150 and len(json.dumps(report)) < 200_000  # the tensor has 400 MB


def test_a_rare_bad_value_comes_before_a_common_one():
    mask = torch.zeros(2, 32, 32, dtype=torch.int64)
    mask[:, [0, -1]] = mask[:, :, [0, -1]] = 255
    mask[1, 9, 9], mask[1, 20, 3] = 21, -1
    found = values.describe(requirement.Requirement("x", mask, 0, 20, ""), None, "cpu")
    firsts = [(e.value, e.position) for e in found.examples[:3]]
    assert firsts == [(21, [1, 9, 9]), (-1, [1, 20, 3]), (255, [0, 0, 0])]


def test_the_commonest_bad_value_keeps_a_position_among_very_many():
    labels = torch.cat([torch.arange(100, 1000), torch.full((50,), 99)])
    found = values.describe(requirement.Requirement("x", labels, 0, 20, ""), None, "cpu")
    assert (found.examples[0].position, found.histogram.bad_values[0]) == ([0], 99)
    assert (99, [900]) in [(e.value, e.position) for e in found.examples]
