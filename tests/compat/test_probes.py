"""A private API that has gone costs its own feature and one line, and nothing else."""

import ctypes
import signal
import sys
import types

import pytest
import torch

import driver
from ipycudaguard.compat import native_frames, probe, python_for_worker, pytorch, torch_for_worker
from ipycudaguard.compat.methods import wrapped_method
from ipycudaguard.state import settings

SELF_TESTS = {
    "dict-versions": python_for_worker.dicts_have_versions.__wrapped__,
    "native-frames": native_frames.handler_works.__wrapped__,
}


@pytest.fixture(autouse=True)
def nothing_lost_yet(monkeypatch):
    monkeypatch.setattr(probe, "unavailable", {})


def test_a_missing_api_gives_its_fallback_and_says_so_once(monkeypatch, capsys):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    assert (pytorch.running_node(), pytorch.running_node()) == (None, None)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cudaguard: placing a fault within backward does not work here")
    assert "_current_autograd_node" in line


def test_another_error_is_not_taken_for_a_changed_api():
    with pytest.raises(RuntimeError, match="Inference tensors"), torch.inference_mode():
        torch_for_worker.version(torch.ones(1))
    assert probe.unavailable == {}


def test_a_setting_that_cannot_be_read_is_left_out(capsys):
    broken = settings.Setting("sys", lambda _: 1 / 0, print)
    table = {"broken": broken, "sound": settings.EARLY["sys.argv"]}
    assert settings.capture(table) == settings.capture(table) == {"sound": sys.argv}
    assert capsys.readouterr().err.count("carrying broken") == 1


@pytest.mark.parametrize("name", SELF_TESTS)
def test_each_self_test_has_an_off_switch(name, monkeypatch):
    if not SELF_TESTS[name]():
        pytest.skip("this system does not have the feature")
    present = [key for key, works in SELF_TESTS.items() if works()]
    monkeypatch.setenv("IPYCUDAGUARD_DISABLE", f"other, {name.upper()} ")
    assert [key for key in present if not SELF_TESTS[key]()] == [name]
    assert probe.unavailable == {}


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its dicts have no counters")
def test_a_dict_counter_that_does_not_move_fails_its_self_test(monkeypatch):
    monkeypatch.setattr(python_for_worker, "dict_version", lambda _: ctypes.c_uint64(1))
    assert not SELF_TESTS["dict-versions"]()
    assert list(probe.unavailable.values()) == ["its self-test failed"]


def test_a_handler_that_dies_fails_its_self_test(monkeypatch):
    if not SELF_TESTS["native-frames"]():
        pytest.skip("this system does not have the feature")
    monkeypatch.setattr(native_frames, "_install", lambda *_: signal.raise_signal(signal.SIGKILL))
    assert not SELF_TESTS["native-frames"]()
    assert list(probe.unavailable.values()) == ["its self-test failed"]


@pytest.mark.parametrize("first_out", [0, 1])
def test_wrapped_methods_come_off_in_either_order(first_out):
    owner = types.SimpleNamespace(say=lambda: "")
    wrappers = [wrapped_method(owner, "say", lambda usual, n=n: usual() + n) for n in "01"]
    for wrapper in wrappers:
        wrapper.__enter__()
    assert owner.say() == "01"
    wrappers.pop(first_out).__exit__(None, None, None)
    assert owner.say() == str(1 - first_out)
    wrappers.pop().__exit__(None, None, None)
    assert owner.say() == ""


def test_guarded_cells_outlive_a_settings_getter_that_fails():
    with driver.kernel() as book:
        book.ok("import torch\nx = torch.ones(2)\ndel torch.get_num_threads")
        first, second = (book.ok("%%cudaguard\nx += 1") for _ in range(2))
        assert [line for line in first.notes if "is off" in line] == first.notes != []
        assert len(first.notes) == 1 and second.notes == []
        assert book.value("x.tolist()") == [3, 3]
        assert "\nOff " in book.ok("%cudaguard").stdout


def test_patches_and_crashes_are_handled_with_both_switches_off():
    with driver.kernel(IPYCUDAGUARD_DISABLE="dict-versions,native-frames") as book:
        book.ok("import colorsys, ctypes")
        book.ok("%%cudaguard\ncolorsys.rgb_to_hsv(0, 0, 0)")
        book.ok("colorsys.rgb_to_hsv = lambda *_: 'patched'")
        assert book.ok("%%cudaguard\ncolorsys.rgb_to_hsv(0, 0, 0)").result == "'patched'"
        report = book.run("%%cudaguard\nctypes.string_at(0)").report
        assert (report["signal"], report["line"], report["native_stack"]) == ("SIGSEGV", 2, [])
