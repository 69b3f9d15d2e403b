"""Assert text in every form that a driver prints, cut anywhere, and in floods."""

import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipycudaguard.diagnose import asserts
from ipycudaguard.diagnose.device_log import DeviceLog
from ipycudaguard.report import Report

AT = "block: [0,0,0], thread: [3,0,0]"
LOSS, LABELS = "/pytorch/aten/src/ATen/native/cuda/Loss.cu", "t >= 0 && t < n_classes"
LINE = f"{LOSS}:250: nll_kernel: {AT} Assertion `{LABELS}` failed.\n"
OLD = "void kernel(Dtype *, long *, int) [with Dtype = float]"
LAMBDA = "lambda [](int)->auto::operator()(int)->auto"
NAN = "probability tensor contains either `inf`, `nan` or element < 0"
FROZEN, COMPILED = "<frozen importlib._bootstrap_external>", "index out of bounds: 0 <= tmp4 < 512"
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def read(*pieces, stream="stderr"):
    log, report = DeviceLog(), Report("device", "The GPU failed")
    shown = "".join(log.feed(piece, stream) for piece in pieces) + log.close()
    log.annotate(report)
    return shown, report


@pytest.mark.parametrize(
    ("line", "file", "function", "condition"),
    [
        (LINE, LOSS, "nll_kernel", LABELS),
        (
            f'../aten/I.cu:93: operator(): {AT} Assertion `i < n && "oob"` failed.',
            "../aten/I.cu",
            "operator()",
            'i < n && "oob"',
        ),
        (f"/p/C.cu:101: {OLD}: {AT} Assertion `{LABELS}` failed.", "/p/C.cu", OLD, LABELS),
        (f"/p/I.cu:60: {LAMBDA}: {AT} Assertion `a` failed.", "/p/I.cu", LAMBDA, "a"),
        (
            f"C:\\a-b\\_w\\I.cu:1300: {AT} Assertion `a < b` failed.\r",
            "C:\\a-b\\_w\\I.cu",
            "",
            "a < b",
        ),
        (
            f"C:/cb/pytorch_1000/T.cu:200: {AT} Assertion `a` failed.",
            "C:/cb/pytorch_1000/T.cu",
            "",
            "a",
        ),
        (f"/p/T.cu:109: k: {AT} Assertion `{NAN}` failed.", "/p/T.cu", "k", NAN),
        (f"/p/T.cu:109: k: {AT} Assertion `` failed.", "/p/T.cu", "k", ""),
        (
            f'/p/G.cuh:55: k: {AT} Assertion `d % 2 && "x\\n"` failed.',
            "/p/G.cuh",
            "k",
            'd % 2 && "x\\n"',
        ),
        (
            f"{LOSS}:250: k: {AT} Assertion t &gt;= 0 &amp;&amp; t < n_classes failed.",
            LOSS,
            "k",
            LABELS,
        ),
        (
            f"/home/u/kern.py:21: unknown: {AT} Assertion `must be positive` failed.",
            "/home/u/kern.py",
            "unknown",
            "must be positive",
        ),
        (
            f"unknown:0: unknown: {AT} Assertion `{COMPILED}` failed.",
            "unknown",
            "unknown",
            COMPILED,
        ),
        (f"{FROZEN}:883: _call: {AT} Assertion `{COMPILED}` failed.", FROZEN, "_call", COMPILED),
        (
            "/p/I.hip:12: select: Device-side assertion `a < b' failed.",
            "/p/I.hip",
            "select",
            "a < b",
        ),
        (
            "/p/I.h:9: k: global id: [1,0,0], local id: [1,0,0] Assertion `a` failed.",
            "/p/I.h",
            "k",
            "a",
        ),
    ],
)
def test_each_form(line, file, function, condition):
    shown, report = read(line.rstrip("\n") + "\n")
    assert shown == ""
    assert [(a.file, a.function, a.condition, a.count) for a in report.asserts] == [
        (file, function, condition, 1)
    ]


def test_every_condition_of_pytorchs_has_a_meaning():
    conditions = Path(__file__).with_name("assert-conditions.txt").read_text().splitlines()[1:]
    assert len(conditions) > 70
    assert [condition for condition in conditions if not asserts.meaning(condition)] == []
    assert asserts.meaning("row >= 0 && row < n_rows") is None


def test_a_compiled_kernels_bound():
    assert asserts.meaning(COMPILED).endswith("for a dimension of size 512")
    assert asserts.meaning("index out of bounds: r2 + (64*x1) < ks0").endswith("compiled kernel")


def test_a_detail_line_on_stdout_joins_its_assert():
    log, condition = DeviceLog(), "result_size == cumsum_ptr[size - 1]"
    detail = (
        f"[CUDA_KERNEL_ASSERT] /p/R.cu:20: k: {AT}: Assertion failed: `{condition}`: 3 is not 4\n"
    )
    assert log.feed(detail, "stdout") == ""
    log.feed(f"/p/R.cu:20: k: {AT} Assertion `{condition}` failed.\n", "stderr")
    (found,) = log.asserts
    assert found.count == 1 and found.meaning.endswith("`output_size`: 3 is not 4")


def test_a_progress_bar_passes_at_once_and_loses_the_assert_glued_to_it():
    log, bar = DeviceLog(), "\r 40%|####  | 4/10 [00:01<00:02, 3.1it/s]"
    assert log.feed(bar, "stderr") == bar
    assert log.feed(LINE[:30], "stderr") + log.feed(LINE[30:] + LINE, "stderr") == "\n"
    assert [(a.file, a.count) for a in log.asserts] == [(LOSS, 2)]


def test_a_host_assertion_and_a_path_are_ordinary_output():
    text = "python: x.c:3: main: Assertion `p' failed.\nAssertionError\n/data/train"
    shown, report = read(text)
    assert shown == text and not report.asserts


def test_a_memory_map_is_folded():
    maps = "7f0000000000-7f0000021000 rw-p 00000000 00:00 0   [heap]\n" * 500
    shown, report = read("free(): invalid pointer\n======= Memory map: ========\n" + maps)
    assert shown == "free(): invalid pointer\n" and report.message == shown.strip()
    assert report.log.endswith("[501 lines of a memory map left out]")


def cut(text, places):
    ends = sorted(place % (len(text) + 1) for place in places)
    return [text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True)]


@seeded
@given(st.lists(st.one_of(st.just(None), st.text(max_size=40))), st.lists(st.integers(0)))
def test_however_the_stream_is_cut_asserts_fold_and_the_rest_passes(lines, places):
    text = "".join(LINE if line is None else line + "\n" for line in lines)
    shown, report = read(*cut(text, places))
    assert shown == "".join(line + "\n" for line in lines if line is not None)
    assert sum(found.count for found in report.asserts) == lines.count(None)


@seeded
@given(st.text(st.characters(exclude_characters="\n"), max_size=80), st.integers(0, 1023))
def test_any_condition_is_read_back(condition, thread):
    line = f"/k.cu:1: k: block: [1,0,0], thread: [{thread},0,0] Assertion `{condition}` failed.\n"
    assert [found.condition for found in read(line)[1].asserts] == [condition]


@seeded
@given(st.lists(st.one_of(st.binary(max_size=20), st.sampled_from(LINE.encode().split(b":")))))
def test_no_bytes_break_the_parser(parts):
    text = b":".join(parts).decode(errors="replace")
    shown, report = read(text)
    assert shown == text or report.asserts


def test_a_million_lines_fold_into_one():
    flood = "".join(LINE.replace("[3,", f"[{n},") for n in range(500))
    shown, report = read(*[flood] * 2000)
    assert shown == "" and [found.count for found in report.asserts] == [10**6]


def test_floods_of_any_kind_take_bounded_memory():
    log, report = DeviceLog(), Report("device", "")
    tracemalloc.start()
    for n in range(150):
        log.feed("x" * 65536, "stdout")
        log.feed("/" + "ssertion: block: [" * 3000, "stderr")
        log.feed("".join(LINE.replace("t >=", f"v{n}_{m} >=") for m in range(20)), "stderr")
        log.feed("\ufffd noise\n" * 1000, "stderr")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    log.annotate(report)
    assert peak < 2_000_000 and len(report.log) < 40_000 and len(report.asserts) == 20
    assert report.log.endswith("[2980 lines of further asserts left out]")
