"""`--nan` inline, in the worker and in a script, and the notice that comes unasked."""

import subprocess

import pytest

import gpu

SETUP = """
import torch
torch.manual_seed(0)
model, losses = torch.nn.Linear(1, 1).to(device), []
optimizer = torch.optim.SGD(model.parameters(), 0.01)
prices = torch.tensor([[1.0], [2.0], [3.0], [-1.0], [4.0]], device=device)
"""
LOOP = """
for price in prices:
    optimizer.zero_grad()
    loss = (model(price) - price.log()).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""


@pytest.mark.parametrize("magic", ["%%cudaguard --nan", "%%cudaguard --inline --nan"])
def test_the_weights_are_those_of_the_last_good_step(best_book, magic):
    best_book.ok(SETUP + LOOP.replace("in prices", "in prices[:3]"))
    good = best_book.value("model.weight.item(), losses")
    best_book.ok(SETUP)
    report = best_book.run(magic + LOOP).report
    assert (report["kind"], report["op"], report["line"]) == ("nan", "log", 4)
    if "inline" not in magic:
        best_book.ok("%cudaguard keep")
    assert best_book.value("model.weight.item(), losses") == good


def test_ruined_weights_are_noticed_once_and_only_under_protection(gpu_book):
    gpu_book.ok(SETUP)
    assert "`model.weight` holds NaN" in gpu_book.ok(LOOP).said
    assert gpu_book.ok(LOOP).said == ""
    gpu_book.ok(f"%cudaguard off{SETUP}")
    assert gpu_book.ok(LOOP).said == ""


def test_the_notice_waits_once_however_many_parameters_there_are(gpu_book):
    if gpu.real():
        pytest.skip("only the simulated GPU counts waits")
    gpu_book.ok("""
        import simcuda, torch
        weights = [torch.ones(2, device=device, requires_grad=True) for _ in range(9)]
        optimizer = torch.optim.SGD(weights)
    """)
    gpu_book.ok("optimizer.step(); before = simcuda.waits()")
    assert gpu_book.value("simcuda.waits() - before") == 1


def test_a_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"device = {gpu.best()!r}{SETUP}{LOOP}")
    command = [*gpu.launcher(gpu.best()), "-m", "ipycudaguard", "--nan", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "`log`" in done.stderr and "price.log()" in done.stderr
