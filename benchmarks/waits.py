"""What checks add to a step on a GPU: waits for the device, counted on the simulated one.

    tests/simcuda/run python benchmarks/waits.py

The exit status is 1 if a step has more extra waits than it is allowed.
"""

import json
import subprocess
import sys
import warnings
from contextlib import nullcontext

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import simcuda
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.rules.reading import first_broken
from ipycudaguard.rules.requirement import Requirement
from ipycudaguard.rules.wrapping import Checks, wrapped

DEVICE = "cuda"
NEW_TOKENS = 10
# It runs in a fresh process, since arming imports modules that this one has already.
ARMING = """
import time
start = time.perf_counter()
import torch
importing = time.perf_counter() - start
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext ipycudaguard")
torch.ones(1, device="cuda")
start = time.perf_counter()
shell.magics_manager.registry["CudaGuard"].protect = True
print([time.perf_counter() - start, importing])
assert "ipycudaguard" in torch._C._dispatch_dump("aten::embedding")
"""


def image_classifier():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 9, 5)
    net = nn.Sequential(*layers).to(DEVICE)

    def step():
        images, labels = torch.rand(6, 3, 8, 8).to(DEVICE), torch.randint(5, (6,)).to(DEVICE)
        F.cross_entropy(net(images), labels).backward()

    return step


def gpt2():
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 100}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).to(DEVICE)


def gpt2_training():
    model = gpt2()

    def step():
        tokens = torch.randint(100, (2, 12)).to(DEVICE)
        model(tokens, labels=tokens).loss.backward()

    return step


def graph_network():
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)).to(DEVICE)
    features, labels = torch.rand(30, 8).to(DEVICE), torch.randint(8, (30,)).to(DEVICE)
    sources, targets = torch.randint(30, (2, 90)).to(DEVICE)

    def step():
        x = features
        for layer in layers:
            x = torch.zeros_like(x).index_add_(0, targets, layer(x).index_select(0, sources))
        F.cross_entropy(x, labels).backward()

    return step


def embedding_tables():
    tables = nn.ModuleList(nn.Embedding(10 + n, 3) for n in range(26)).to(DEVICE)
    head = nn.Linear(26 * 3, 1).to(DEVICE)

    def step():
        columns, clicked = torch.randint(10, (8, 26)).to(DEVICE), torch.rand(8, 1).to(DEVICE)
        rows = torch.cat([table(columns[:, n]) for n, table in enumerate(tables)], 1)
        F.binary_cross_entropy(head(rows).sigmoid(), clicked).backward()

    return step


def no_indices():
    net, x = nn.Linear(8, 8).to(DEVICE), torch.rand(4, 8).to(DEVICE)
    optimizer = torch.optim.AdamW(net.parameters())

    def step():
        F.mse_loss(net(x).relu(), x).backward()
        optimizer.step()

    return step


def generating(do_sample, padded=False):
    model, prompt = gpt2().eval(), torch.randint(1, 100, (1, 4)).to(DEVICE)
    mask = {"attention_mask": torch.tensor([[0, 1, 1, 1]]).to(DEVICE)} if padded else {}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return lambda: model.generate(prompt, do_sample=do_sample, pad_token_id=0, **lengths, **mask)


def mixture_of_experts():
    """Routes tokens with the ops that Transformers uses."""
    table, ids = torch.rand(20, 8).bfloat16().to(DEVICE), torch.randint(20, (4,)).to(DEVICE)
    experts = torch.rand(8, 8, 8).bfloat16().to(DEVICE)

    def step():
        x = table[ids + 0]
        for _ in range(6):
            chosen, order = x.topk(2).indices.flatten().sort()
            ends = chosen.float().histc(8, 0, 7).cumsum(0, dtype=torch.int32)
            mixed = torch._grouped_mm(x[order // 2], experts, ends)
            back = torch.empty_like(order).index_put_((order,), torch.arange(8, device=DEVICE))
            x = mixed[back].view(4, 2, 8).mean(1)

    return step


def adaptive_pools():
    x = torch.rand(2, 3, 8, 8, device=DEVICE, requires_grad=True)
    return lambda: sum(F.adaptive_max_pool2d(x, 1).sum() for _ in range(16)).backward()


# Each step, and the extra waits that it is allowed.
STEPS = {
    "Image classifier": (image_classifier, 1),
    "GPT-2 training": (gpt2_training, 3),
    "Six-layer graph network": (graph_network, 0),
    "26 embedding tables": (embedding_tables, 2),
    "No indices at all": (no_indices, 0),
    f"generate, {NEW_TOKENS} tokens, greedy": (lambda: generating(False), NEW_TOKENS),
    f"generate, {NEW_TOKENS} tokens, sampled": (lambda: generating(True), 2 * NEW_TOKENS),
    f"generate, {NEW_TOKENS} tokens, padded": (
        lambda: generating(False, padded=True),
        2 * NEW_TOKENS,
    ),
    "Six layers of experts": (mixture_of_experts, 7),
    "16 adaptive max pools": (adaptive_pools, 0),
}
WAYS = {
    "plain": nullcontext,
    "protected": lambda: wrapped(Checks(lambda fault: AssertionError(fault), requested=False)),
    "checks()": checking,
}


def waits(step, way, turns=5):
    with way():
        step()  # the allocator's first requests wait too
        before = simcuda.waits()
        for _ in range(turns):
            step()
        return (simcuda.waits() - before) / turns


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and any(
            torch.is_tensor(a) and a.is_cuda for a in tree_leaves(args)
        )
        return func(*args, **(kwargs or {}))


def launches_for_a_mask():
    labels = torch.zeros(4, 1024, 1024, dtype=torch.int64, device=DEVICE)
    with Launches() as launches:
        assert first_broken([Requirement("target", labels, 0, 20, "", exempt=255)]) is None
    return launches.count


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    missed = False
    print(f"{'Waits in one step':<32}" + "".join(f"{way:>11}" for way in [*WAYS, "allowed"]))
    for name, (make, allowed) in STEPS.items():
        step = make()
        plain, protected, _ = counts = [waits(step, way) for way in WAYS.values()]
        most = plain + allowed
        print(f"{name:<32}" + "".join(f"{count:>11g}" for count in counts) + f"{most:>11g}")
        missed |= protected > most
    print(f"Launches that check 4×1024×1024 labels: {launches_for_a_mask()}")
    if "--no-times" not in sys.argv:
        runs = [subprocess.check_output([sys.executable, "-c", ARMING]) for _ in range(5)]
        arming, importing = sorted(map(json.loads, runs))[2]
        print(f"Arming: {arming:.3f} s, which is {arming / importing:.1%} of `import torch`")
    return missed


if __name__ == "__main__":
    sys.exit(main())
