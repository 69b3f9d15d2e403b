"""What is known of the training step whose loss or gradients are not finite."""

from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ipycudaguard.diagnose.scope import Scope


class Call(NamedTuple):
    """A call of a module that no other module has made."""

    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Step(NamedTuple):
    """`history` has the loss and the gradients' norm of each earlier backward pass, oldest first.

    `caller` is the user's frame that made the last of the `calls`, and `random` has the states
    that the first one started from.
    """

    scope: Scope
    loss: float
    is_loss_bad: bool
    weights: list[Tensor]
    optimizer_steps: int
    history: list[tuple[float, float]]
    calls: list[Call]
    caller: FrameType | None
    random: dict[str, Any]
