"""Custom operators and `torch.compile`, which each process must set up for itself."""

from typing import Any

from ipycudaguard.compat import operators
from ipycudaguard.state.containers import Inline
from ipycudaguard.state.graph.kinds import Description, Kind, pairs
from ipycudaguard.state.graph.reducers.registry import EncoderView, reduces

OPERATOR = Kind("torch.operator", operators.define, operators.register)
COMPILER = Kind("torch.compiler", operators.make_compiler)


@reduces(operators.OPERATOR_CLASS)
def _operator(op: Any, encoder: EncoderView) -> Description:
    *definition, tags = operators.definition(op)
    kernels, rules, vmap, casts, modes = operators.registrations(op)
    rest = (Inline(rules), vmap, Inline(map(Inline, casts.items())), Inline(pairs(modes)))
    return Description(OPERATOR, (*definition, Inline(tags)), (*pairs(kernels), *rest))


@reduces(operators.COMPILER_CLASS)
def _compiler(context: Any, encoder: EncoderView) -> Description:
    backend, options = operators.compiler_arguments(context)
    return Description(COMPILER, (backend, Inline(map(Inline, options.items()))))
