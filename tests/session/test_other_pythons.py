"""A recovery file's values restore under another Python than the one that saved them.

To add the file of the Python at hand, run `python tests/session/test_other_pythons.py` with
`tests` on PYTHONPATH.
"""

import shutil
import sys
from pathlib import Path

import pytest

import driver

DATA = Path(__file__).parents[1] / "data"
THIS_PYTHON = "{}.{}".format(*sys.version_info)
IMPORTS = """
import argparse, array, collections, datetime, decimal, fractions, functools, http, io, ipaddress
import logging, operator, pathlib, random, re, types, typing, urllib.parse, uuid
import numpy as np, torch
"""
VALUES = {
    "plain": "{'a': [1, 2.5, None, b'x', 1j], (1, 2): frozenset({3}), 4: bytearray(b'y')}",
    "ranges": "range(2, 9, 3), slice(1, None), ...",
    "paths": "pathlib.Path('/data/train.csv'), pathlib.PurePosixPath('a/b').with_suffix('.pt')",
    "times": "datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(3)",
    "numbers": "decimal.Decimal('1.10'), fractions.Fraction(1, 3), array.array('i', [1])",
    "ids": "uuid.UUID(int=5), ipaddress.ip_address('127.0.0.1'), urllib.parse.urlsplit('a://b/c')",
    "counts": "collections.Counter('aab'), collections.defaultdict(list, a=[1])",
    "queues": "collections.deque([1], 4), collections.OrderedDict(a=1), collections.ChainMap({})",
    "options": "argparse.Namespace(rate=0.1), types.SimpleNamespace(size=2), http.HTTPStatus.OK",
    "pattern": "re.compile('a+', re.I)",
    "callables": "functools.partial(max, 1), operator.itemgetter(1), logging.getLogger('train')",
    "hints": "list[int], typing.List[int], typing.TypeVar('T', bound=int)",
    "error": "KeyError('a')",
    "buffer": "io.StringIO('text')",
    "stream": "random.Random(1)",
    "arrays": "np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array(['a'])",
    "tensors": "torch.arange(4).view(2, 2).t(), torch.Size([2]), torch.float16",
    "model": "(torch.manual_seed(0), torch.nn.Sequential(torch.nn.Linear(2, 1)))[1]",
}
# Where a `repr` shows too little, or an address.
LOOKS = {
    "buffer": "{}.getvalue()",
    "stream": "{}.random()",
    "model": "{}(torch.ones(2)).item()",
}


def save(path):
    with driver.kernel() as book:
        book.ok(IMPORTS + "\n".join(f"{name} = {value}" for name, value in VALUES.items()))
        book.ok(
            "def double(x): return 2 * x\nclass Net:\n    def size(self): return 1\nnet = Net()"
        )
        # The file is committed, so it must not name the folders of this checkout.
        book.ok(
            "__import__('importlib').import_module('ipycudaguard.session.recovery')"
            ".is_installed = lambda path: True"
        )
        assert "Not saved" not in book.ok(f"%cudaguard recover {path}").said


@pytest.mark.parametrize("saved_by", ["3.11", "3.13", "3.14"])
def test_the_values_restore_and_the_code_is_named_as_lost(book, saved_by, tmp_path):
    file = Path(shutil.copy(DATA / f"python-{saved_by}.recovery", tmp_path))
    file.chmod(0o600)
    said = book.ok(f"%cudaguard restore {file}").said
    lost = [line.split("`")[1] for line in said.splitlines() if line.startswith("- ")]
    assert lost == ([] if saved_by == THIS_PYTHON else ["double", "Net", "net"]), said
    assert said.count("another version of Python") == len(lost)
    book.ok(IMPORTS)
    for name, value in VALUES.items():
        look = LOOKS.get(name, "{}").format
        assert book.value(f"repr({look(name)})") == book.value(f"repr({look(f'({value})')})")


if __name__ == "__main__":
    save(DATA / f"python-{THIS_PYTHON}.recovery")
