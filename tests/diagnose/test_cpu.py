"""Every way to ask for the GPU lands on the CPU."""

from diagnose import forks

PROGRAM = """
import io, json, torch
from torch import nn
from ipycudaguard.compat.cpu_mapping import on_cpu

saved = io.BytesIO()
torch.save(torch.ones(2, device="cuda"), saved)

class Back(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.sum()
    @staticmethod
    def backward(ctx, grad): return torch.ones(2, device="cuda")

def gradient():
    x = torch.ones(2, device="cuda", requires_grad=True)
    Back.apply(x).backward()
    return x.grad

def by_default():
    with torch.device("cuda"):
        return torch.ones(2)

def in_autocast():
    with torch.autocast("cuda"):
        product = torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")
    assert product.dtype == torch.float16
    return product

ways = [
    lambda: torch.ones(2, device="cuda"),
    lambda: torch.tensor([1], device=torch.device("cuda", 0)),
    lambda: torch.ones(2).cuda(),
    lambda: torch.ones(2).to(0),
    lambda: torch.ones(2).to("cuda:0", torch.float64),
    lambda: torch.ones(2).to(device="cuda"),
    lambda: torch.ones(2).type("torch.cuda.LongTensor"),
    lambda: torch.cuda.FloatTensor([1.0]),
    lambda: nn.Linear(2, 2).cuda().weight,
    lambda: nn.Linear(2, 2).to("cuda").weight,
    lambda: nn.Linear(2, 2, device="cuda").weight,
    lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
    lambda: torch.load(io.BytesIO(saved.getvalue())),
    lambda: torch.load(io.BytesIO(saved.getvalue()), map_location="cuda"),
    gradient, by_default, in_autocast,
]
compiled = []
double = torch.compile(lambda x: x * 2, backend=lambda graph, _: compiled.append(1) or graph)
with on_cpu():
    inside = [way().device.type for way in ways]
    double(torch.ones(2))
    eager = not compiled
double(torch.ones(2))
print(json.dumps([inside, [way().device.type for way in ways], eager, compiled]))
"""


def test_requests_are_mapped_inside_and_not_after():
    inside, after, eager, compiled = forks.output(PROGRAM, "cuda")
    assert set(inside) == {"cpu"} and set(after) == {"cuda"}
    assert eager and compiled == [1]
