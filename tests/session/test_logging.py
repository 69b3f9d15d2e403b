"""The debug log that a bug report can carry."""

import re
from pathlib import Path

import driver

GUIDE = (Path(__file__).parents[2] / "docs" / "install.md").read_text()


def test_the_documented_log_covers_kernel_and_worker_and_is_otherwise_silent():
    (recipe,) = (
        code for code in re.findall(r"```python\n(.*?)```", GUIDE, re.S) if "logging" in code
    )
    with driver.kernel() as book:
        book.ok("import logging\nlogging.basicConfig(level=logging.DEBUG)\nrows = [1]")
        assert "ipycudaguard" not in book.ok("%%cudaguard\nrows.append(2)").stderr
        book.ok("logging.root.handlers.clear()")
        book.ok(recipe)
        assert book.ok("%%cudaguard\nrows.append(3)").stderr == ""
        lines = (book.home / "cudaguard.log").read_text().splitlines()
    assert sum("Sending ['rows']" in line for line in lines) == 1
    assert sum("Committed 0 new and 1 changed" in line for line in lines) == 1
    assert any("worker: " in line for line in lines)
