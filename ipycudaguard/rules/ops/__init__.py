"""The table of checks. A new check is one `Rule` in the file of its family."""

from ipycudaguard.rules.ops import indexing, losses, probabilities, structures

RULES = (*indexing.RULES, *losses.RULES, *probabilities.RULES, *structures.RULES)
