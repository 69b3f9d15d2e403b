"""A pad token that the embeddings lack, with distilgpt2 already on the GPU."""

import pytest

import gpu

SETUP = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tok = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
tok.add_special_tokens({"pad_token": "[PAD]"})
texts = ["The kernel keeps its state, whatever the cell does.", "So does the GPU."]
batch = tok(texts, padding=True, return_tensors="pt").to(device)
weights = model.transformer.wte.weight.sum().item()
"""
CELL = "with torch.no_grad():\n    logits = model(**batch).logits"


@pytest.fixture(scope="module")
def loaded(running):
    book = running.get(gpu.best())
    book.ok(SETUP)
    return book


def assert_intact(book):
    assert book.value("model.transformer.wte.weight.sum().item() == weights")
    assert not book.value("'logits' in globals()")


def test_a_check_names_the_token(loaded):
    failed = loaded.run(f"%%cudaguard\n{CELL}")
    report, offender = failed.report, failed.report["offender"]
    padding = loaded.value("(batch['input_ids'] == 50257).nonzero().tolist()")
    assert failed.status == "error"
    assert (report["kind"], report["line"]) == ("index", 3)
    assert report["module"] == "model.transformer.wte"
    assert offender["name"] == 'batch["input_ids"]'
    assert offender["shape"] == loaded.value("list(batch['input_ids'].shape)")
    assert (offender["valid"], offender["seen"][1]) == ([0, 50256], 50257)
    assert offender["bad_count"] == len(padding) > 0
    assert [example["position"] for example in offender["examples"]] == padding
    assert report["state"] == "rolled_back"
    assert report["gpu"] == {"cuda": "usable", "cpu": "unused"}[gpu.best()]
    assert loaded.value("__import__('ipycudaguard').last_report().headline") == report["headline"]
    assert_intact(loaded)


def test_without_checks_the_device_asserts(loaded):
    gpu.require()
    failed = loaded.run(f"%%cudaguard --no-checks\n{CELL}")
    report = failed.report
    assert (failed.status, report["kind"], report["line"]) == ("error", "device", 3)
    shapes = {tensor["name"]: tensor["shape"] for tensor in report["tensors"]}
    assert shapes['batch["input_ids"]'] == loaded.value("list(batch['input_ids'].shape)")
    (folded,) = report["asserts"]
    assert folded["count"] > 1
    assert "Assertion" not in failed.stderr
    assert_intact(loaded)


def test_a_guarded_cell_mends_it_for_a_plain_one(loaded):
    loaded.ok("%%cudaguard\nmodel.resize_token_embeddings(len(tok), mean_resizing=False);")
    loaded.ok(CELL)
    assert loaded.value("logits.shape[-1], logits.device.type") == (50258, gpu.best())
    assert loaded.value("model.lm_head.weight is model.transformer.wte.weight")
