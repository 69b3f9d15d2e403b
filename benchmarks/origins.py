"""What finding a report's origins costs in a notebook of 500 cells, each of 15 lines.

python benchmarks/origins.py    # It needs no GPU.
"""

import time

from IPython.core.interactiveshell import InteractiveShell

from ipycudaguard.diagnose import launch_report
from ipycudaguard.diagnose.checker import find_report
from ipycudaguard.diagnose.checking import checking
from ipycudaguard.diagnose.scope import Scope

CELLS = 500
SETUP = """import torch
config = {"classes": 5}
model = torch.nn.Linear(4, config["classes"])
y = torch.tensor([1, 7])"""
FAULT = "torch.nn.functional.cross_entropy(model(torch.ones(2, 4)), y)"
OTHER = "w = [2 * k for k in range(3)]\n"
FILLERS = {
    "none uses the fault's names": OTHER * 15,
    "all read them": "isinstance(model, int)\nlen(y)\nq = y.sum() + config['classes']\n" * 5,
    "all change them": "y += 0\nconfig['seed'] = 1\n" + OTHER * 13,
}


def main():
    shell, search, seconds = InteractiveShell.instance(), launch_report.of_launch, []
    shell.showtraceback = lambda *args, **kwargs: None

    def timed(*args):
        start = time.thread_time()
        found = search(*args)
        seconds.append(time.thread_time() - start)
        return found

    launch_report.of_launch = timed
    for name, filler in FILLERS.items():
        shell.reset()
        start = time.thread_time()
        for cell in [SETUP, *[filler] * CELLS]:
            shell.run_cell(cell, store_history=True)
        running = time.thread_time() - start
        with checking(Scope(shell.user_ns, None)):
            error = shell.run_cell(FAULT, store_history=True).error_in_exec
        is_cut = any(origin.lost == "" for origin in find_report(error).origins)
        share = f"{seconds[-1] / running:.0%} of the time that the cells took"
        print(f"Where {name}: {seconds[-1]:.2f} s of CPU time, {share}{', cut short' * is_cut}")


if __name__ == "__main__":
    main()
