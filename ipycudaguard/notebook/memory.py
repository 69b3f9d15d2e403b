"""Who holds the GPU's memory: `%cudaguard memory`, `%cudaguard free`, and a dead context's loss."""

from __future__ import annotations

import gc
import sys
from typing import TYPE_CHECKING, Any

from ipycudaguard.diagnose import health
from ipycudaguard.diagnose.exceptions import forget_last_error
from ipycudaguard.diagnose.memory import statistics
from ipycudaguard.report import Memory, wording
from ipycudaguard.report import memory as words
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.messages import note

if TYPE_CHECKING:
    from ipycudaguard.diagnose.memory.survey import Survey
    from ipycudaguard.session.session import Session

_HELD_WORK = "the failed cell's work"
_MOST_NAMED = 5


def _survey(namespace: dict[str, Any], session: Session | None) -> Survey:
    if not health.has_context():
        raise GuardRefused(note("no-context"))
    if not statistics.has_statistics():
        raise GuardRefused(note("no-statistics"))
    health.require_context()
    from ipycudaguard.diagnose.memory.survey import Survey  # This imports torch.

    work = [held.transaction.kept_objects() for held in session.holding.works] if session else []
    return Survey(namespace, [], {_HELD_WORK: work})


def cards(namespace: dict[str, Any], session: Session | None) -> list[Memory]:
    survey = _survey(namespace, session)
    return [survey.of_card(device) for device in health.devices()]


def lost_with_context(namespace: dict[str, Any]) -> str:
    """Names the variables that hold the most of a dead context's memory."""
    from ipycudaguard.diagnose.memory.survey import Survey

    holders = [root for root in Survey(namespace, []).variables if root.held]
    holders.sort(key=lambda root: -root.held.total())
    names = wording.names(root.name for root in holders[: 2 * _MOST_NAMED])
    return note("tensors-lost/named", names=names) if names else note("tensors-lost/unnamed")


def free(shell: Any, session: Session | None, force: bool = False) -> str:
    """Let go of the last error, and of each output that alone holds some of the GPU's memory.

    Nothing else has a failed cell's work, or what the worker keeps, so those go only by `force`.
    """

    def holding() -> list[str]:
        return [r.name for r in _survey(shell.user_ns, session).roots if r.kind and r.held]

    holders, before = holding(), statistics.reserved()
    said: list[str] = [note("debug-lost")] if _forget_error(shell) else []
    # Once one holder is gone, another may turn out to hold the same tensors.
    tried: list[str] = []
    while holders := [name for name in holders if name not in tried]:
        for name in holders:
            if name.startswith("Out["):
                _forget_output(shell, shell.user_ns["_oh"].pop(int(name[4:-1])))
            elif name in shell.user_ns:
                _forget_output(shell, shell.user_ns[name])
        tried += holders
        holders = holding()
    if dropped := [name for name in tried if name.startswith("Out[")]:
        said.append(note("outputs-dropped", names=wording.names(dropped)))
    if session:
        said += session.free(_HELD_WORK in tried, force)
    gc.collect()
    sys.modules["torch"].cuda.empty_cache()
    freed = note("freed", size=words.size(before - statistics.reserved()))
    return f"{' '.join([freed, *said])}\n\n{_the_rest(cards(shell.user_ns, session))}"


def _the_rest(cards: list[Memory]) -> str:
    holders = sorted((h for card in cards for h in card.holders), key=lambda h: -h.bytes)
    if not holders:
        return "No variable holds any."
    rows = [
        f"- `{h.name}`: {words.size(h.bytes)} of {words.what(h)}" for h in holders[:_MOST_NAMED]
    ]
    if len(holders) > _MOST_NAMED:
        rows.append(f"- {len(holders) - _MOST_NAMED} smaller ones")
    return "\n".join(["Your variables hold the rest:", *rows])


def _forget_error(shell: Any) -> bool:
    had_frames = getattr(sys, "last_traceback", None) is not None
    forget_last_error()
    # After `%debug`, the debugger keeps the frames too. IPython makes a new one when it is needed.
    shell.InteractiveTB.tb = shell.InteractiveTB.pdb = shell.last_execution_result = None
    return had_frames


def _forget_output(shell: Any, value: object) -> None:
    """IPython has it under `_`, `_7` and the like, each of which it has also marked as hidden."""
    for name in [name for name, held in shell.user_ns_hidden.items() if held is value]:
        own = shell.user_ns.get(name) is value
        if name.strip("_"):
            del shell.user_ns_hidden[name]
            if own:
                del shell.user_ns[name]
        else:  # If these were missing, IPython would think that the user had taken them.
            shell.user_ns_hidden[name] = ""
            shell.user_ns.update({name: ""} if own else {})
    for name in ("_", "__", "___"):
        if getattr(shell.displayhook, name) is value:
            setattr(shell.displayhook, name, "")
