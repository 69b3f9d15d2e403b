"""What a guarded cell pays on a GPU: a second context, and copies to the worker and back."""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import driver

TOUCH = "torch.ones(1, device=device).item()"


def timed(book: driver.Kernel, source: str, times: int = 1) -> float:
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        book.ok(source)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def main(megabytes: int) -> None:
    with driver.kernel("cuda") as book:
        book.ok("import torch")
        book.ok("%%cudaguard\nimport torch")
        context = timed(book, TOUCH)
        second_context = timed(book, f"%%cudaguard\n{TOUCH}")
        book.ok(f"tensors = [torch.rand({megabytes << 14}, device=device) for _ in range(16)]")
        copy = timed(book, f"for t in tensors: t.copy_(t.cpu())\n{TOUCH}", 3)
        one = timed(book, "%%cudaguard\ntensors[3] += 1", 3)
        every = timed(book, "%%cudaguard\nfor t in tensors: t += 1", 3)
    print(f"{'Guarded':<40}{'seconds':>8}{'ratio':>8}  to")
    for what, ours, theirs, other in (
        ("The first use of CUDA", second_context, context, "the kernel's own"),
        (f"{megabytes} MiB, of which 1/16 changes", one, copy, "a copy to the host and back"),
        (f"{megabytes} MiB, all of which changes", every, copy, "the same"),
    ):
        print(f"{what:<40}{ours:>8.3f}{ours / theirs:>8.2f}  {other}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    main(parser.parse_args().megabytes)
