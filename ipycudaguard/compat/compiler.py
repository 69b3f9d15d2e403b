"""What `torch.compile` has cost this process."""

import sys

from ipycudaguard.compat.probe import private


@private("timing `torch.compile`", 0.0)
def seconds_compiling() -> float:
    if not (utils := sys.modules.get("torch._dynamo.utils")):
        return 0.0
    phases = ("entire_frame_compile", "entire_backward_compile")
    return float(sum(utils.cumulative_time_spent_ns.get(phase, 0) for phase in phases) / 1e9)
