"""How the kernel gives a new worker the host tensors that its predecessor had kept."""

from dataclasses import dataclass
from typing import NamedTuple

from ipycudaguard.protocol.request import Request


class Piece(NamedTuple):
    """The bytes from `start` to `end` of a storage of this `size`."""

    key: int
    size: int
    start: int
    end: int


@dataclass
class Refill(Request[None]):
    """The pieces lie one after another at the start of the outbound file."""

    pieces: list[Piece]
