import re
from pathlib import Path

from ipycudaguard.diagnose import hints
from rules import table


def test_the_table_in_the_docs_is_current():
    page = table.PAGE.read_text(encoding="utf-8")
    assert "`embedding`" in page
    assert page == table.current_page(), "run tests/rules/table.py"


def test_every_hint_is_in_the_docs():
    sources = "".join(path.read_text() for path in Path(hints.__file__).parents[1].rglob("*.py"))
    names = set(re.findall(r'Hint\(\s*"([\w-]+)"', sources))
    page = table.PAGE.read_text(encoding="utf-8")
    assert len(names) > 20 and not [name for name in names if f"`{name}`" not in page]
