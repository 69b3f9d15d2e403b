"""The peak of `memory_allocated()` under `--lend`, against a plain cell's, on a nearly full card.

It counts bytes and no time, so the simulated GPU serves. The exit status is 1 if a peak is missed.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import driver

MOST = 1.02
SETUP = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(32))).to(device)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
x = torch.randn(8, 2048, device=device)
model(x).sum().backward()
"""
STEP = "optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()"
CELLS = {
    "`zero_grad` and the optimizer's first step": STEP,
    "A later step": STEP,
    "`del optimizer`, and a new one's first step": (
        f"del optimizer\noptimizer = torch.optim.AdamW(model.parameters(), foreach=False)\n{STEP}"
    ),
    "`del`, `model.cpu()`, and a new tensor": (
        "del optimizer\nmodel.cpu()\nbig = torch.empty(2 << 30, dtype=torch.uint8, device=device)"
    ),
}
MEASURE = "torch.cuda.reset_peak_memory_stats()\n{}\nprint(torch.cuda.max_memory_allocated())"


def peaks(magic: str) -> list[int]:
    with driver.kernel("cuda", SIMCUDA_MEMORY_MB="2930") as book:
        book.ok(SETUP)
        return [int(book.ok(magic + MEASURE.format(cell)).stdout) for cell in CELLS.values()]


def main() -> None:
    rows = list(zip(CELLS, peaks("%%cudaguard --lend\n"), peaks(""), strict=True))
    for what, ours, plain in rows:
        print(f"{what:<48}{ours / plain:.4f}×  {ours >> 20} / {plain >> 20} MiB")
    sys.exit(any(ours / plain > MOST for _, ours, plain in rows))


if __name__ == "__main__":
    main()
