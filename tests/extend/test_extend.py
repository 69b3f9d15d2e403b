"""The examples of docs/usage.md, run as they stand, and mistakes in using `extend`."""

import re
from pathlib import Path

import pytest

import driver
from ipycudaguard import extend, extensions

PAGE = (Path(__file__).parents[2] / "docs" / "usage.md").read_text().partition("## Your own")[2]
OP, RULE, HINT, CLASS, REDUCER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
MAGICS = ["", "%%cudaguard --inline\n", "%%cudaguard\n"]
BAD_LABEL = (
    "torch.nn.functional.nll_loss(torch.ones(2, 3, device=device), "
    "torch.tensor([0, {}], device=device))"
)


@pytest.fixture
def own_book(running):
    """A kernel in which nothing is registered yet."""
    book = running.get("cuda")
    book.ok("import torch, ipycudaguard.extensions; ipycudaguard.extensions.replace({})")
    return book


def test_each_example_fits_in_ten_lines():
    assert max(len(example.splitlines()) for example in (RULE, HINT, REDUCER)) <= 10


def test_a_rule_stops_a_launch_that_would_kill_the_context():
    with driver.kernel("cuda", simulated_only=True) as book:
        book.ok("import torch\nmy_kernel = torch.ops.simcuda.lookup")
        book.ok("rows, ids = torch.arange(6.0).view(3, 2).cuda(), torch.tensor([1, 3]).cuda()")
        book.ok(OP + RULE)
        for magic in MAGICS:
            report = book.run(f"{magic}lookup(rows, ids)").report
            assert (report["op"], report["gpu"]) == ("mylib.lookup", "usable"), magic
            assert (report["offender"]["name"], report["offender"]["valid"]) == ("ids", [0, 2])
            assert (
                book.ok(f"{magic}lookup(rows, ids - 1).tolist()").result
                == "[[0.0, 1.0], [4.0, 5.0]]"
            )
        book.ok(OP + RULE)  # People rerun cells, and that defines the op again.
        for magic in MAGICS:
            assert book.run(f"{magic}lookup(rows, ids)").report["op"] == "mylib.lookup", magic


def test_a_rule_from_a_guarded_cell_holds_there_and_in_the_kernel():
    with driver.kernel("cuda", simulated_only=True) as book:
        book.ok("import torch\nrows, ids = torch.ones(3, 2).cuda(), torch.tensor([3]).cuda()")
        rule = """%%cudaguard
from ipycudaguard import extend
@extend.rule("simcuda::lookup")
def check(table, index, asserts):
    return extend.within("index", index, 0, len(table) - 1)
"""
        launch = "torch.ops.simcuda.lookup(rows, ids)"
        assert book.run(rule + launch).report["op"] == "simcuda.lookup"
        book.ok(rule)
        assert book.run(launch).report["offender"]["valid"] == [0, 2]
        assert book.value("rows.sum().item()") == 6


@pytest.mark.parametrize("magic", MAGICS)
def test_a_hint_is_given_only_on_its_evidence(own_book, magic):
    own_book.ok(HINT)
    own_book.ok(HINT)
    hints = own_book.run(magic + BAD_LABEL.format(99)).report["hints"]
    assert [hint["fix"] for hint in hints if hint["name"] == "unlabelled"] == [
        "df = df[df.label != 99]"
    ]
    hints = own_book.run(magic + BAD_LABEL.format(255)).report["hints"]
    assert [hint["name"] for hint in hints] == ["ignore-value"]


@pytest.mark.parametrize("magic", MAGICS)
def test_a_hint_that_raises_hides_no_other(own_book, magic):
    own_book.ok(
        """
        from ipycudaguard import extend
        @extend.hint
        def broken(report, arguments): return 1 / 0
        @extend.hint
        def sound(report, arguments): return extend.Hint("mine", str(arguments["target"].shape))
        """
    )
    report = own_book.run(magic + BAD_LABEL.format(255)).report
    assert [hint["name"] for hint in report["hints"]] == ["mine", "ignore-value"]
    assert "The hint `broken` failed with ZeroDivisionError." in report["notes"]


def test_a_reducer_gives_the_worker_its_own_connection(book):
    book.ok(CLASS)
    book.ok("corpus = Corpus('rows.db'); corpus.db.execute('create table t as select 7')")
    query = "corpus.db.execute('select * from t').fetchall()"
    own = f"%%cudaguard\ntype(corpus.db) is sqlite3.Connection, {query}"
    assert book.ok(own).result == "(False, [(7,)])"
    book.ok(REDUCER)
    assert book.ok(own).result == "(True, [(7,)])"
    assert not book.ok("%%cudaguard\nother = Corpus('rows.db')").notes
    assert book.value("other.db.execute('select * from t').fetchall()") == [(7,)]


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: extend.rule("lookup"), "takes the name of an op"),
        (lambda: extend.rule(len), "takes the name of an op"),
        (lambda: extend.rule("nowhere::lookup"), "PyTorch has no op 'nowhere::lookup'"),
        (lambda: extend.rule("aten::embedding"), "has a rule of ipycudaguard's own"),
        (lambda: extend.hint("text"), "a hint is a function, not str"),
        (lambda: extend.reducer("Corpus"), "takes a class"),
    ],
)
def test_a_mistake_is_named_and_registers_nothing(register, message):
    before = extensions.everything()
    with pytest.raises((TypeError, ValueError), match=message):
        register()
    assert extensions.everything() == before
