"""Private parts of `torch.compile`'s default back end. Its modules are imported late."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ipycudaguard.compat.probe import private

_PASS = "post_grad_custom_post_pass"


@private("protecting compiled code", None)
def with_pass(backend: Any, graph: Any, make_pass: Callable[[Any, bool], Any]) -> Any:
    """`make_pass` gets Dynamo's graph and whether CUDA graphs are on, and may return a pass.

    The pass is an option of that one compilation. So its backward graph gets it too, whenever that
    is compiled, and `torch.export` and AOTInductor never do.
    """
    from torch._functorch import config as autograd
    from torch._inductor import config, custom_graph_pass

    # `aot_compile` and precompilation set this, since they save the code for another process.
    is_for_deployment = getattr(autograd, "bundled_autograd_cache", False)
    is_captured = backend.config.get("triton.cudagraphs", config.triton.cudagraphs)
    if is_for_deployment or not (ours := make_pass(graph, is_captured)):
        return None
    if theirs := backend.config.get(_PASS, getattr(config, _PASS)):
        if hasattr(custom_graph_pass, "get_custom_graph_passes"):
            ours = [*custom_graph_pass.get_custom_graph_passes(theirs), ours]
        else:
            ours.earlier = theirs
    backend = copy.copy(backend)
    backend.config = {**backend.config, _PASS: ours}
    return backend


def pass_class() -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def fake_mode() -> AbstractContextManager[Any]:
    from torch._inductor.virtualized import V

    return V.fake_mode


def is_whole_graph(graph: Any) -> bool:
    """A pass is also run on the bodies of FlexAttention and `torch.cond`, which cannot wait."""
    return "user_visible_output_idxs" in graph.find_nodes(op="output")[0].meta


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    torch._assert_async(holds, message)
