"""Everyday notebooks, run plain and guarded. The cases and their tiers are model-labelled."""

import tomllib
from pathlib import Path

import pytest
from IPython.core.inputtransformer2 import TransformerManager

CASES = tomllib.loads(Path(__file__).with_name("transparency.toml").read_text())["case"]
# These cannot be exact. Each must name its variable, and say what to do.
LOUD = {
    "func_lru_cache_contents": "cached results of `load`",
    "autograd_graph_out_of_guard": "backward reached `loss`",
    "autograd_graph_into_guard": "backward reached `loss`",
    "iter_generator_consumed": "`gen2` (generator) could not leave",
}


# A case that names no device does the same in both kernels.
ON_GPU = [
    case
    for case in CASES
    if ("device" in str(case) or "cuda" in str(case)) and not case.get("cpu_only")
]
RUNS = [
    pytest.param(device, case, id=f"{device}-{case['id']}")
    for device, cases in (("cpu", CASES), ("cuda", ON_GPU))
    for case in cases
]


@pytest.mark.parametrize(("device", "case"), RUNS)
def test_guarded_is_plain_or_loud(running, device, case):
    if "= !" in "".join(case["cells"]) and "!" in TransformerManager().transform_cell("x = !true"):
        pytest.skip("from Python 3.12 on, IPython 7 cannot read `x = !command` in any cell")
    notebook = (device, case["before"], case["cells"], case["after"])
    if case["id"] in LOUD:
        _, guarded = running.both(*notebook)
        said = "\n".join(line for o in guarded for line in (*o.notes, o.error or ""))
        assert LOUD[case["id"]] in said
        assert "--inline" in said
    else:
        guarded = running.assert_same(*notebook)
        assert any(outcome.error for outcome in guarded) == case["id"].startswith("error_")
        notes = [note for outcome in guarded for note in outcome.notes]
        if case["id"].startswith("compile_"):  # A kernel makes this remark only once.
            notes = [note for note in notes if "Every guarded cell compiles again" not in note]
        assert bool(notes) == (case["id"] in ("leftover_unpicklables", "func_lru_cache_usable"))
