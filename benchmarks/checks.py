"""What checks cost on a dispatch-bound training step, beside the other ways to watch ops.

    python benchmarks/checks.py [--device cuda]

The ways take turns step by step, and each ratio is the median of its turns' ratios to plain.
"""

import argparse
import statistics
import time
import warnings
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GPT2Config, GPT2LMHeadModel

import ipycudaguard
from ipycudaguard.diagnose.checking import checking


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def seconds(work, device):
    start = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def training_step(device):
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=6, n_embd=32, n_head=2, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(0, config.vocab_size, (2, 16), device=device)

    def step():
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    return step


def ratio(way, step, device, turns):
    ratios = []
    for _ in range(turns):
        times = []
        for context in (nullcontext, way):
            with context():
                step()  # entering evicts caches, which a cell pays for only once
                times.append(seconds(step, device))
        ratios.append(times[1] / times[0])
    return statistics.median(ratios)


def enter_and_leave():
    with checking():
        pass


def handled_fault(table, index):
    try:
        table[index]
    except IndexError:
        return
    raise AssertionError("the index was meant to be bad")


def main(device, turns):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    step = training_step(device)
    for name, way, count in (
        ("plain again", nullcontext, turns),
        ("checks", checking, turns),
        ("checks with nan=True", lambda: ipycudaguard.checks(nan=True), turns),
        ("a TorchDispatchMode that does nothing", PassThrough, turns // 5 + 1),
        ("anomaly mode", torch.autograd.detect_anomaly, turns // 5 + 1),
    ):
        print(f"{ratio(way, step, device, count):5.2f}×  {name}")

    def median_ms(work):
        return 1000 * statistics.median(seconds(work, device) for _ in range(turns))

    print(f"{median_ms(step):5.1f} ms  one plain step")
    print(f"{median_ms(enter_and_leave):5.1f} ms  turning checks on and off")
    table, index = torch.ones(4, device=device), torch.tensor([4], device=device)
    with checking():
        print(f"{median_ms(lambda: handled_fault(table, index)):5.1f} ms  a fault that is handled")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=100)
    main(**vars(parser.parse_args()))
