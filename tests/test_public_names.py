"""What has been released keeps working. Add to these lists, and never take from them."""

import dataclasses
import inspect

import pytest

import ipycudaguard
from ipycudaguard import report
from ipycudaguard.kernel.options import Options
from ipycudaguard.notebook import arguments, magic

FIELDS = {
    "Assert": "file function condition count meaning",
    "Example": "position value window",
    "Frame": "file line function source user",
    "Hint": "name cause fix",
    "Histogram": "span counts bad_values bad_counts",
    "Offender": "name shape dtype device valid seen bad_count examples histogram",
    "Operand": "name shape dtype device seen type summary",
    "Replay": "mode verdict",
    "Report": "kind headline hints op line module offender tensors stack asserts signal state "
    "device gpu source loop message native_stack log trace replay notes version",
    "SourceLine": "number text span",
    "Step": "text op frame seen",
    "Window": "origin values bad",
}


def test_the_package():
    assert {"GuardError", "checks", "last_report"} <= set(ipycudaguard.__all__)
    for name in ("checks", "last_report"):
        inspect.signature(getattr(ipycudaguard, name)).bind()
    for name in ("load_ipython_extension", "unload_ipython_extension"):
        inspect.signature(getattr(ipycudaguard, name)).bind(shell=None)
    assert ipycudaguard.GuardError is report.GuardError


def test_the_reports_module():
    assert {*FIELDS, "GuardError", "Kind", "MIME_TYPE", "Number", "VERSION"} <= set(report.__all__)
    assert (report.MIME_TYPE, report.VERSION) == ("application/vnd.ipycudaguard.report+json", 1)


def options(line):
    return arguments.cell_options(line, Options(checks=None, blocking=None, inline=None), None)


@pytest.mark.parametrize(("name", "released"), FIELDS.items())
def test_fields_keep_their_positions(name, released):
    fields = dataclasses.fields(getattr(report, name))
    assert [field.name for field in fields][: len(released.split())] == released.split()
    # Recovery files name these classes by their module.
    assert getattr(report, name).__module__ == "ipycudaguard.report.model"


@pytest.mark.parametrize("flag", ["inline", "checks", "blocking", "lend"])
def test_the_cell_magics_switches(flag):
    assert getattr(options(f"--{flag}"), flag) is True
    assert getattr(options(f"--no-{flag}"), flag) is False


def test_the_timeout():
    assert options("--timeout 2.5").timeout == 2.5


@pytest.mark.parametrize(
    "line",
    [
        *("status", "on", "on --worker", "off", "keep", "keep --force", "replay", "replay -y"),
        *("replay --trace --yes", "replay --cpu --skip 3 7-9", "replay --sanitizer"),
        *("replay --keep-going", "scan", "scan train --limit 5", "memory", "free"),
        *("recover", "recover file", "restore", "restore file"),
    ],
)
def test_the_commands(line):
    assert arguments.line_parser().read(line).command == line.split()[0]


def test_the_settings():
    released = "protect inline checks blocking lend timeout start_method transport"
    traits = magic.CudaGuard.class_traits(config=True)
    assert set(released.split()) <= traits.keys()
    assert {"fork", "spawn"} <= set(traits["start_method"].values)
    assert {"memfd", "file"} <= set(traits["transport"].values)
