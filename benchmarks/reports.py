"""How much a memory report accounts for, and what memory and dataset reports cost.

python benchmarks/reports.py    # It needs a GPU, real or simulated.
"""

import time

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

from ipycudaguard.diagnose.checker import find_report
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.diagnose.memory.explain import explain
from ipycudaguard.diagnose.scope import Scope

MILLION = 10**6


def trained():
    """The variables after three steps of training, and ten losses that keep their graphs."""
    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=8000)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(8000, (8, 128)).cuda()
    for _ in range(3):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    losses = [model(ids, labels=ids).loss for _ in range(10)]
    return {"model": model, "optimizer": optimizer, "ids": ids, "losses": losses}


def memory_report(variables):
    try:
        torch.empty(10**13, device="cuda")
    except torch.OutOfMemoryError as error:
        start = time.perf_counter()
        memory = explain(error, Scope(variables, None)).memory
        return memory, time.perf_counter() - start


def dataset_report(dataset):
    try:
        with checking(Scope({"dataset": dataset}, None)):
            for (labels,) in DataLoader(dataset, 8):
                start = time.perf_counter()
                torch.nn.functional.cross_entropy(torch.ones(8, 10).cuda(), labels.cuda())
    except IndexError as error:
        return find_report(error).dataset, time.perf_counter() - start


def main():
    variables = trained()
    memory_report(variables)
    _, alone = memory_report(variables)
    crowds = {
        "nothing else": None,
        "a million dicts": [{"n": n} for n in range(MILLION)],
        "a million strings": list(map(str, range(MILLION))),
    }
    for name, crowd in crowds.items():
        memory, seconds = memory_report({"records": crowd} | variables)
        share = sum(holder.bytes for holder in memory.holders) / torch.cuda.memory_allocated()
        ending = "complete" if memory.complete else "cut short"
        print(
            f"Beside {name}: {share:.1%} named, {seconds:.2f} s ({seconds / alone:.1f}x), {ending}"
        )

    times = []
    for size in (1000, 1000, MILLION):
        labels = torch.arange(size) % 10
        labels[[3, -1]] = 12
        found, seconds = dataset_report(TensorDataset(labels))
        times.append(seconds)
    read = f"{found.scanned:,} labels read, {found.bad_count} bad"
    print(f"{read}: {seconds:.2f} s ({seconds / times[1]:.1f}x a thousand)")


if __name__ == "__main__":
    main()
