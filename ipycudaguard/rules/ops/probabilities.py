"""Probabilities, rates and other real values."""

import torch
from torch import Tensor

from ipycudaguard.rules.requirement import Requirement
from ipycudaguard.rules.rule import Arguments, Rule


def _unit(argument: str, tensor: Tensor) -> list[Requirement]:
    headline = "`{op}` needs values from 0 to 1, but {name} holds {value}"
    return [Requirement(argument, tensor, 0, 1, headline, "value", "probability")]


def _not_negative(argument: str, tensor: Tensor, what: str) -> list[Requirement]:
    headline = f"`{{op}}` needs {what} of 0 or more, but {{name}} holds {{value}}"
    return [Requirement(argument, tensor, 0, None, headline, "value")]


def _bernoulli(a: Arguments, cuda: bool) -> list[Requirement]:
    argument = "p" if "p" in a else "self"
    p = a[argument]
    if not a["self"].numel() or not p.is_floating_point():
        return []
    if cuda and p.dtype == torch.float64 and a["self"].dtype != torch.float64:
        p = p.float()
    return _unit(argument, p)


def _multinomial(a: Arguments, cuda: bool) -> list[Requirement]:
    weights = a["self"]
    if not weights.is_floating_point() or weights.dim() not in (1, 2) or not weights.numel():
        return []
    invalid = "`{op}` needs finite probabilities of 0 or more, but {name} holds {value}"
    empty = "`{op}` has nothing to sample from: a row of {name} is all zeros"
    zeros = (weights.amax(-1, keepdim=True) == 0).expand_as(weights)
    return [
        Requirement("self", weights, 0, None, invalid, "value", "probability", finite=True),
        Requirement("self", weights, None, None, empty, "value", bad=zeros),
    ]


def _assertion(a: Arguments, cuda: bool) -> list[Requirement]:
    condition = a["self"]
    if condition.numel() != 1:
        return []
    said = a.get("assert_msg", "").replace("{", "{{").replace("}", "}}")
    headline = "An assertion on a tensor failed" + (f": {said}" if said else "")
    truth = condition != 0
    return [Requirement("self", truth, None, None, headline, "value", bad=~truth)]


def _pool_samples(a: Arguments, cuda: bool) -> list[Requirement]:
    samples, count = a["random_samples"], len(a["output_size"])
    outside = torch.zeros_like(samples, dtype=torch.bool)
    axes = zip(a["self"].shape[-count:], a["kernel_size"], a["output_size"], strict=True)
    for axis, (size, window, outputs) in enumerate(axes):
        # The kernel's own arithmetic. It is safe for most samples outside 0 to 1, too.
        column = 1 - axis if count == 2 else axis
        sample = samples[..., column, None].to(torch.promote_types(samples.dtype, torch.float32))
        step = (size - window) / max(outputs - 1, 1)
        places = torch.arange(outputs - 1, device=samples.device)
        starts = ((places + sample) * step).trunc() - (sample * step).trunc()
        outside[..., column] = ((starts < 0) | (starts > size - window)).any(-1)
    headline = "The sample {value} puts a pooling window outside the input"
    return [Requirement("random_samples", samples, None, None, headline, "value", bad=outside)]


RULES = (
    Rule(
        "binary_cross_entropy binary_cross_entropy.out",
        "`nn.BCELoss`",
        "0 ≤ input ≤ 1 and 0 ≤ target ≤ 1",
        lambda a, cuda: _unit("self", a["self"]) + _unit("target", a["target"]),
    ),
    Rule(
        "multinomial multinomial.out",
        "`multinomial`, `Categorical`, `generate(do_sample=True)`",
        "probabilities are finite and ≥ 0, and no row is all zeros",
        _multinomial,
    ),
    Rule(
        "bernoulli bernoulli.out bernoulli.Tensor bernoulli_.Tensor",
        "`bernoulli`",
        "0 ≤ p ≤ 1",
        _bernoulli,
        differs="CUDA first rounds p to float32, unless the output is float64.",
    ),
    Rule(
        "poisson poisson.out",
        "`poisson`",
        "rate ≥ 0",
        lambda a, cuda: _not_negative("self", a["self"], "rates"),
    ),
    Rule(
        "normal.Tensor_Tensor normal.float_Tensor normal.Tensor_Tensor_out normal.float_Tensor_out",
        "`normal`, `Normal.sample`",
        "std ≥ 0",
        lambda a, cuda: _not_negative("std", a["std"], "standard deviations"),
    ),
    Rule(
        "_assert_async _assert_async.msg",
        "`torch._assert_async`",
        "the value is not zero",
        _assertion,
    ),
    Rule(
        "fractional_max_pool2d fractional_max_pool3d",
        "`fractional_max_pool2d(_random_samples=)`",
        "each sample keeps its windows inside the input",
        _pool_samples,
    ),
)
