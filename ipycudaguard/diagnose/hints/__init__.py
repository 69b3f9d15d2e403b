"""Advice from evidence. A hint is one small function, which gives None without evidence."""

import itertools

from ipycudaguard import extensions
from ipycudaguard.diagnose.advice import ask
from ipycudaguard.diagnose.hints import indices, reals
from ipycudaguard.diagnose.hints.evidence import Evidence
from ipycudaguard.report import Hint

__all__ = ["Evidence", "hints_for"]

# The most particular evidence comes first, and the first hint that holds is the only one given.
_HINTS = (
    indices.changed_since_forward,
    reals.not_finite,
    reals.logits,
    reals.unscaled,
    reals.slightly_outside,
    indices.tokenizer_too_large,
    indices.segment_ids,
    indices.too_long,
    indices.added_token,
    indices.two_valued_labels,
    indices.ignore_value,
    indices.on_the_edge,
    indices.reserved_zero,
    indices.start_at_one,
    indices.gaps,
    indices.raw_ids,
    indices.too_few_classes,
    indices.negative_row,
    indices.stale_offsets,
    indices.too_many_slots,
)


def hints_for(evidence: Evidence) -> list[Hint]:
    """The user's own hints know the user's data, so all of them are given, ahead of ours."""
    report, arguments = evidence.report, evidence.fault.arguments
    found = list(ask(extensions.registered("hint").values(), report, report, arguments))
    return found + list(itertools.islice(ask(_HINTS, report, evidence), 1))
