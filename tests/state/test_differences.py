"""What depends on the process is exact in a guarded cell, or is said once, and only then."""

import textwrap
import tomllib
import uuid
from pathlib import Path

import psutil
import pytest

from ipycudaguard.state import order, per_process

CASES = tomllib.loads(Path(__file__).with_name("differences.toml").read_text())
FAULT = "torch.ones(1)[torch.tensor([1])]"
GUARD = "%%cudaguard\n"


def writing(case):
    """A cell that writes the case's modules. `LIB` is installed, and `OWN` is the user's."""
    lines = ["import importlib, os, pathlib, sys", "os.makedirs('site-packages', exist_ok=True)"]
    lines += ["sys.path.append(os.path.abspath('site-packages'))"]
    for key, path in (("library", "site-packages/LIB.py"), ("own", "OWN.py"), ("other", "OWN2.py")):
        lines += [f"pathlib.Path({path!r}).write_text({case[key]!r})"] if key in case else []
    return "\n".join([*lines, "importlib.invalidate_caches()"])


@pytest.mark.parametrize("name", CASES)
def test_exact_or_said_once(running, name):
    case, tag = CASES[name], uuid.uuid4().hex[:8]
    named = lambda text: text.replace("LIB", f"lib{tag}").replace("OWN", f"own{tag}")  # noqa: E731
    before = [named(writing(case)), named(case["before"])]
    cells, after = list(map(named, case["cells"])), named(case["after"])
    plain, guarded = running.both(case.get("device", "cpu"), before, cells, after)
    assert plain[-1].stdout and not any(o.error for o in plain), [o.traceback for o in plain]
    notes = [line for outcome in guarded for line in outcome.notes]
    if "says" in case:
        assert len(notes) == 1 and named(case["says"]) in notes[0], notes
    else:
        assert [o.evidence for o in guarded] == [o.evidence for o in plain], notes
        assert notes == []


def test_a_new_worker_leaves_what_a_top_level_wrote_alone(book):
    source = """
        import os, shutil, subprocess, torch
        shutil.rmtree("runs", ignore_errors=True); os.makedirs("runs")
        LOG = open("train.log", "w", buffering=1)
        torch.save(torch.rand(1), "start.pt")
        subprocess.run("echo once >> calls", shell=True)
        class Net:
            log = LOG
            def step(self): self.log.write("step\\n"); return os.listdir("runs")
    """
    book.ok(f"open('noisy.py', 'w').write({textwrap.dedent(source)!r})")
    book.ok("import importlib; importlib.invalidate_caches()\nimport noisy, os, torch")
    book.ok("open('runs/best', 'w').close(); noisy.Net().step(); saved = torch.load('start.pt')")
    for _ in range(2):
        outcome = book.ok(f"{GUARD}noisy.Net().step()")
        assert (outcome.result, outcome.notes) == ("['best']", [])
        book.run(f"{GUARD}os.abort()")
    assert book.value("open('train.log').read(), open('calls').read()") == ("step\n" * 3, "once\n")
    assert book.value("torch.load('start.pt').item() == saved.item()")


@pytest.mark.parametrize("start", ["os.system('sleep 77 &')", "subprocess.Popen(['sleep', '77'])"])
def test_a_process_that_no_variable_holds_is_named(book, start):
    book.ok("import os, subprocess")
    assert book.ok(f"{GUARD}subprocess.run(['true']);").notes == []
    (said,) = book.ok(f"{GUARD}{start};").notes
    assert "`sleep 77`" in said
    process = psutil.Process(int(said.split()[3]))
    assert book.ok(f"{GUARD}1").notes == [] and process.is_running()
    book.run(f"{GUARD}os.abort()")
    process.wait(10)


def test_files_that_native_code_wrote_are_named_after_a_rollback(book, tmp_path):
    far, farther = tmp_path / "a" / "model.pt", tmp_path / "b" / "weights"
    far.parent.mkdir(), farther.parent.mkdir()
    book.ok(f"import torch, safetensors.torch\nplaces = [{str(far)!r}]; open('old', 'w').close()")
    book.ok("import os; os.makedirs('out', exist_ok=True); open('gone', 'w').close()")
    written, advice, *_ = book.run(f"""
        %%cudaguard
        torch.save(torch.ones(1), places[0]); os.remove("gone")
        for path in ("out/near", "{farther}"):
            safetensors.torch.save_file(dict(w=torch.ones(1)), path)
        {FAULT}
    """).report["notes"]
    assert str(far) in written and "gone" in written and "keep" in advice
    assert "out/near" in written and str(farther) in written and "old`" not in written


@pytest.mark.parametrize(
    ("name", "value", "stays"),
    [
        *[(name, 3, False) for name in ("BLOCK_SIZE", "_checkpoint_every", "start_step", "_clock")],
        *[(name, "/x", False) for name in ("cache_dir", "HF_DATASETS_CACHE")],
        *[(name, {}, False) for name in ("_blocks", "POOLING_LAYERS", "memory", "_handlers")],
        *[(name, True, True) for name in ("_is_initialized", "_didInit", "_warned", "HAS_LOADED")],
        *[(name, {}, True) for name in ("_kernelCache", "CACHED_FILES", "_memo", "thread_pool")],
        *[("_wrapper_id", 0x7F0000001230, True), ("run_id", 12, False)],
        ("most_bytes", 1 << 40, False),
        *[(name, 7, True) for name in ("_handle", "dataPtr", "_owner_pid")],
    ],
)
def test_a_name_is_read_word_by_word(name, value, stays):
    assert per_process.stays(name, value) is stays


@pytest.mark.parametrize(
    ("source", "shows"),
    [
        *[
            (s, True)
            for s in ("list(d.tags)", "for t in d['tags']: pass", "f(d.tags)", "tags.pop()")
        ],
        *[(s, True) for s in ("[t for t in tags[k]]", "d.get('tags')", "tags.items()", "[*tags]")],
        *[(s, False) for s in ("x in d.tags", "len(tags)", "sorted(d['tags'])", "d.tags.add(x)")],
        *[(s, False) for s in ("tags['other']", "tags |= x", "any(t for t in tags)", "d.tags = 1")],
    ],
)
def test_which_uses_show_a_sets_order(source, shows):
    assert ("tags" in order.uses(source).names) is shows


def test_reading_a_librarys_wrapper_keeps_nothing_alive(book):
    library = "def wrap(model):\n    def call(): return model.weight.sum()\n    return call\n"
    book.ok(writing({"library": library}).replace("LIB", "wrappers"))
    book.ok("import gc, weakref, torch, wrappers\nnet = torch.nn.Linear(1, 1)")
    book.ok("call, watch = wrappers.wrap(net), weakref.ref(net)")
    book.ok(f"{GUARD}call();")
    book.ok("del call, net; gc.collect();")
    assert book.value("watch() is None")
