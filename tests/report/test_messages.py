"""The code and the catalogue agree: most notes are rare, and a typo would show only then."""

import ast
import string
from pathlib import Path

import ipycudaguard
from ipycudaguard.report import messages

TREES = {p: ast.parse(p.read_text()) for p in Path(ipycudaguard.__file__).parent.rglob("*.py")}
NODES = [node for tree in TREES.values() for node in ast.walk(tree)]
CATALOGUE = messages.catalogue()


def fields_of(template):
    names = {name for _, name, _, _ in string.Formatter().parse(template) if name}
    return names - CATALOGUE["phrases"].keys()


def literals(node):
    """The strings that an expression can be, as far as its text shows."""
    if isinstance(node, ast.IfExp):
        return literals(node.body) + literals(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) else []


def calls():
    """Each use of a message: its section, its code, and the fields that it is given."""
    for node in NODES:
        if not isinstance(node, ast.Call) or any(k.arg is None for k in node.keywords):
            continue
        given = {keyword.arg for keyword in node.keywords}
        match node.func, node.args:
            case ast.Name("note" | "hint" as name), [code, *_]:
                section = f"{name}s"
            case ast.Attribute(attr="note" | "note_at"), [_, code]:
                section, given = "notes", given | {"path"}
            case ast.Name("add_once"), [_, code]:
                section = "notes"
            case _:
                continue
        yield from ((section, text, given) for text in literals(code))


def test_each_use_gives_the_fields_that_its_message_needs():
    uses = list(calls())
    assert len(uses) > 100
    assert [use for use in uses if not fields_of(CATALOGUE[use[0]][use[1]]) <= use[2]] == []


def test_each_message_is_used():
    strings = {node.value for node in NODES if isinstance(node, ast.Constant)}
    # Some variants are chosen by a variable, as in f"heap/{variant}".
    codes = [*CATALOGUE["notes"], *CATALOGUE["hints"]]
    assert [c for c in codes if c not in strings and f"{c.partition('/')[0]}/" not in strings] == []


def test_a_note_keeps_its_code_and_a_users_braces():
    made = messages.note("in-thread", name="{INLINE} {0}")
    assert made == "It happened in the thread `{INLINE} {0}`."
    assert (messages.code_of(made), made.fields) == ("in-thread", {"name": "{INLINE} {0}"})
    assert messages.code_of(str.__str__(made)) is None
