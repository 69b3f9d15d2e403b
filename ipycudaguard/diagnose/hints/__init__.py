"""Advice from evidence. A hint is one small function, which gives None without evidence."""

import itertools

from ipycudaguard import extensions
from ipycudaguard.diagnose.advice import ask, runs_as_pasted
from ipycudaguard.diagnose.hints import models, numbering, sources
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.report import Hint

__all__ = ["Evidence", "hints_for"]


def _from_dataset(evidence: Evidence) -> Hint | None:
    if not evidence.report.dataset:
        return None
    from ipycudaguard.diagnose.hints.datasets import from_dataset

    return from_dataset(evidence.report)


def _of_reals(e: Evidence) -> Hint | None:
    """A bad row or class has to do with real numbers only if it is what NaN has been cast to."""
    if e.requirement.role in ("row", "class") and not e.has_cast_nan:
        return None
    from ipycudaguard.diagnose.hints import reals

    return reals.not_finite(e) or reals.logits(e) or reals.unscaled(e) or reals.slightly_outside(e)


# The most particular evidence comes first, and the first hint that holds is the only one given.
_HINTS = (
    models.changed_since_forward,
    sources.tiny_temperature,
    _of_reals,
    models.background,
    sources.limit_is_written,
    models.smooth_mask,
    models.tokenizer_too_large,
    models.segment_ids,
    models.too_long,
    models.added_token,
    _from_dataset,
    numbering.by_disagreement,
)


def hints_for(evidence: Evidence) -> list[Hint]:
    """The user's own hints know the user's data, so all of them are given, ahead of ours."""
    report, arguments = evidence.report, evidence.fault.arguments
    found = list(ask(extensions.registered("hint").values(), report, report, arguments))
    for ours in itertools.islice(ask(_HINTS, report, evidence), 1):
        ours.fix = ours.fix if ours.fix and runs_as_pasted(ours.fix, evidence.stack) else None
        found.append(ours)
    return found
