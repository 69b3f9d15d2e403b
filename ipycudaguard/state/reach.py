"""Which of the notebook's variables some code can reach."""

import ast
import dis
import functools
import itertools
import re
import types
from dataclasses import dataclass, field

_WORD = re.compile(r"[^\W\d]\w*")
# Text, passed to a magic or to `eval`, that can reach any variable at all.
_OPEN_ENDED = re.compile(r"(?<![.\w])(?:(?:globals|locals|vars|dir)\(\s*\)|(?:eval|exec)\()")
_WHOLE_NAMESPACE_MAGICS = {"who", "whos", "who_ls", "reset", "reset_selective", "psearch", "run"}
_NAMESPACE_ATTRIBUTES = {"user_ns", "user_global_ns", "__globals__", "f_globals", "f_locals"}
# Calls that read variables which are named in a string.
_READS_TEXT = frozenset(
    """get_ipython query eval evaluate sql sqldf execute timeit repeat run from_formula ols glm
    logit mixedlm dmatrix dmatrices""".split()
)


@dataclass
class Mentions:
    """What a code object and those within it name."""

    read: set[str] = field(default_factory=set)
    deleted: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    reads_text: bool = False
    everything: bool = False


@functools.lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    found = Mentions()
    texts: list[str] = []
    codes = [code]
    for inner in codes:
        codes += [const for const in inner.co_consts if isinstance(const, types.CodeType)]
        texts += [const for const in inner.co_consts if isinstance(const, str)]
        _scan(inner, found)
    found.words.update(word for text in texts for word in _WORD.findall(text))
    if "get_ipython" in found.read:
        found.everything |= any(map(_OPEN_ENDED.search, texts))
        found.everything |= not _WHOLE_NAMESPACE_MAGICS.isdisjoint(texts)
    found.reads_text = not _READS_TEXT.isdisjoint(found.read | found.attributes)
    found.everything |= not _NAMESPACE_ATTRIBUTES.isdisjoint(found.attributes)
    looks_up_main = "__main__" in texts and "modules" in found.attributes
    found.everything |= looks_up_main or "__main__" in found.imports
    return found


def _scan(code: types.CodeType, found: Mentions) -> None:
    instructions = [i for i in dis.get_instructions(code) if i.opname != "PUSH_NULL"]
    for instruction, following in itertools.pairwise(instructions):
        action, _, scope = instruction.opname.partition("_")
        name = instruction.argval
        if scope in ("NAME", "GLOBAL", "FROM_DICT_OR_GLOBALS") and action != "IMPORT":
            {"LOAD": found.read, "DELETE": found.deleted, "STORE": found.stored}[action].add(name)
            bare_call = following.opname in ("PRECALL", "CALL") and following.arg == 0
            looks_around = name in ("locals", "vars", "dir") and code.co_name == "<module>"
            if name in ("globals", "eval", "exec") or (looks_around and bare_call):
                found.everything = True
        elif scope in ("ATTR", "METHOD"):
            found.attributes.add(name)
        elif instruction.opname == "IMPORT_NAME":
            found.imports.add(name)
        elif instruction.opname == "SETUP_ANNOTATIONS":
            found.read.add("__annotations__")


def overwritten(source: str) -> set[str]:
    """The names that a cell always assigns before it reads them, so their old values can stay."""
    tree, free = ast.parse(source), set[str]()
    _follow(tree.body, set(), free)
    return _names(tree, ast.Load) - free


def _names(node: ast.AST, use: type) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, use)}


def _follow(block: list[ast.stmt], bound: set[str], free: set[str]) -> None:
    for statement in block:
        # Any of a compound statement's blocks may be skipped or cut short.
        match statement:
            case ast.For():
                free |= (_loads(statement.iter) | _loads(statement.target)) - bound
                _follow(statement.body, bound | _targets(statement.target), free)
                _follow(statement.orelse, set(bound), free)
            case ast.If() | ast.While():
                free |= _loads(statement.test) - bound
                _follow(statement.body, set(bound), free)
                _follow(statement.orelse, set(bound), free)
            case ast.With():
                free |= set().union(*map(_loads, statement.items)) - bound
                named = (item.optional_vars for item in statement.items if item.optional_vars)
                _follow(statement.body, bound.union(*map(_targets, named)), free)
            case _:
                free |= _loads(statement) - bound
        match statement:
            case ast.Assign():
                bound.update(*map(_targets, statement.targets))
            case ast.FunctionDef() | ast.ClassDef():
                bound.add(statement.name)


def _loads(node: ast.AST) -> set[str]:
    augmented = (n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign))
    return _names(node, ast.Load).union(n.id for n in augmented if isinstance(n, ast.Name))


def _targets(node: ast.expr) -> set[str]:
    if isinstance(node, (ast.Tuple, ast.List)):
        return set().union(*map(_targets, node.elts))
    return {node.id} if isinstance(node, ast.Name) else set()
