"""More notebooks that must behave the same guarded and plain, one for each rule's hard edge."""

import sys
import textwrap
import tomllib
from pathlib import Path

import IPython
import pytest

CASES = tomllib.loads(Path(__file__).with_name("notebooks.toml").read_text())


@pytest.mark.parametrize("name", CASES)
def test_guarded_is_plain_or_loud(running, name):
    case = CASES[name]
    notebook = (case.get("device", "cpu"), [case["before"]], case["cells"], case["after"])
    if "says" in case:
        _, guarded = running.both(*notebook)
        assert case["says"] in "\n".join(
            line for o in guarded for line in (*o.notes, o.error or "")
        )
    else:
        guarded = running.assert_same(*notebook)
        said = [line for o in guarded for line in (*o.notes, o.error) if line]
        # What compiling costs is worth a word, but is no difference in the result.
        assert [line for line in said if "`torch.compile` took" not in line] == []


def test_a_module_edited_under_autoreload(running, tmp_path):
    if sys.version_info >= (3, 12) and IPython.version_info < (8,):
        pytest.skip("IPython 7's autoreload needs the module `imp`, which Python 3.12 removed")

    def version(number):
        source = f"""
            "Edition {number}"
            SEEN = []
            class Net:
                "Net {number}"
                def forward(self): return {number}
            def scale(x, by={number}): SEEN.append(x); return x * by
            {"def extra(): return 'new'" if number > 1 else ""}
            {"#" * number}
        """
        touch = f"os.utime(path, (0, time.time() + {number}))"
        return f"path.write_text({textwrap.dedent(source)!r}); {touch}"

    use = "print(net.forward(), scale(5), edited.SEEN, type(net) is edited.Net, dir(edited))"
    use += "; print(edited.__doc__, net.__doc__)"
    shown = []
    for name, magic in (("plain", ""), ("", "%%cudaguard\n")):
        book = running.get("cpu", name)
        book.ok("import os, pathlib, time\npath = pathlib.Path('edited.py')\n" + version(1))
        book.ok("%load_ext autoreload\n%autoreload 2")
        book.ok("import edited\nfrom edited import scale\nnet = edited.Net()")
        outputs = [book.ok(magic + use).stdout]
        for edit in (version(2), version(3), "%autoreload 0\npath.write_text('def broken(')"):
            book.ok(edit)
            outputs.append(book.ok(magic + use).stdout)
        book.run(magic + "raise ValueError" if not magic else magic + "os.abort()")
        shown.append([*outputs, book.ok(magic + use).stdout])
    assert shown[0] == shown[1]
    assert shown[0][2].startswith("3 15")
