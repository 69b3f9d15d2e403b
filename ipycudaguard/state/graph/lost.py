"""What takes the place of an object that could not come back."""

from typing import Any, NoReturn

from ipycudaguard.report.messages import note
from ipycudaguard.state.graph.kinds import Kind


class LostError(RuntimeError):
    """The notebook used an object that stayed behind in a worker."""


class Lost:
    """Fails at any use, so that it is never mistaken for the object."""

    __slots__ = ("__weakref__", "_path", "_what")

    def __init__(self, what: str, quiet: bool = False) -> None:
        """`quiet` matters only in the record, which the worker reads to name its losses."""
        self._what, self._path = what, "This object"

    def __repr__(self) -> str:
        return f"<{self._what}, lost with the guarded cell that made it>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LostError(str(note("lost-object-used", path=self._path, type=self._what)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # display hooks and copy probe for these
            raise AttributeError(name)
        self._refuse()

    __call__ = __iter__ = __next__ = __len__ = __bool__ = __getitem__ = __setitem__ = _refuse
    __contains__ = __enter__ = __exit__ = __await__ = __index__ = __float__ = _refuse


def _set_path(lost: Lost, path: str) -> None:
    if path:
        lost._path = f"`{path}`"  # noqa: SLF001


LOST = Kind("lost", Lost, by_reference=True, set_path=_set_path)
