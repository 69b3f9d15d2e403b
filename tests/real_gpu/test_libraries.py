"""Protection and guarded cells beside CUDA graphs, streams, cuDNN and sparse tensors."""

import pytest

LOOKUP = """
import threading, torch
from torch.nn import functional as F
table, ids = torch.arange(10.0, device=device)[:, None], torch.tensor([3, 1], device=device)
"""
CAPTURE = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    rows = F.embedding(ids, table)
ids += 1
graph.replay()
print(rows.flatten().tolist())
"""


@pytest.mark.parametrize("magic", ["", "%%cudaguard --inline", "%%cudaguard"])
def test_checks_step_aside_for_a_capture(card, gpu_book, magic):
    gpu_book.ok(LOOKUP)
    assert gpu_book.ok(magic + CAPTURE).stdout == "[4.0, 2.0]\n"


def test_a_check_in_one_thread_leaves_anothers_capture_whole(card, gpu_book):
    gpu_book.ok(LOOKUP)
    done = gpu_book.ok("""
        side, results = torch.cuda.Stream(), []
        def look_up():
            with torch.cuda.stream(side):
                results[:] = [F.embedding(ids.add_(0), table)]
        look_up(); look_up()  # Without checks, a third call neither allocates nor waits.
        graph, thread = torch.cuda.CUDAGraph(), threading.Thread(target=look_up)
        graph_stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(graph_stream):
            graph.capture_begin()
            doubled = table * 2
            thread.start(); thread.join()
            graph.capture_end()
        graph.replay(); torch.cuda.synchronize()
        print(doubled[3].item(), results[0].flatten().tolist())
    """)
    assert (done.stdout, done.stderr) == ("6.0 [3.0, 1.0]\n", "")


def test_a_check_reads_what_its_stream_has_still_to_write(card, gpu_book):
    gpu_book.ok(LOOKUP)
    cell = """
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            ids += {}
            F.embedding(ids, table)
    """
    assert gpu_book.run(cell.format(7)).report["offender"]["seen"] == [8, 10]
    gpu_book.ok(cell.format(-1))


def test_a_check_before_cudnns_ctc(card, gpu_book):
    gpu_book.ok(LOOKUP + "scores = torch.rand(5, 1, 4, device=device).log_softmax(2)")
    loss = "F.ctc_loss(scores, torch.tensor([1, {}], dtype=torch.int32), [5], [2]).item()"
    assert gpu_book.value(loss.format(3)) > 0
    assert gpu_book.run(loss.format(4)).report["op"] == "_cudnn_ctc_loss"


NOTEBOOKS = {
    "cudnn": (
        """
        torch.backends.cudnn.deterministic = True
        lstm, conv = torch.nn.LSTM(4, 4, 2).to(device), torch.nn.Conv1d(3, 3, 1).to(device)
        x, weights = torch.rand(2, 3, 4, device=device), [*lstm.parameters(), conv.weight]
        """,
        "lstm(conv(x))[0].sum().backward(); torch.optim.Adam(weights, fused=True).step()",
        "lstm(conv(x))[0].tolist()",
    ),
    "sparse": (
        "coo = torch.eye(3, device=device).to_sparse(); csr = coo.to_sparse_csr()",
        "coo *= 2; csr.values().add_(1); product = csr @ coo.to_dense()",
        "coo.to_dense().tolist(), csr.to_dense().tolist(), product.tolist()",
    ),
    "attention under autocast": (
        """
        layer = torch.nn.TransformerEncoderLayer(64, 2, 8, batch_first=True).to(device)
        x = torch.rand(2, 8, 64, device=device)
        """,
        "with torch.autocast('cuda', torch.bfloat16): y = layer(x).detach()",
        "y.sum().item(), torch.rand(1, device=device).item()",
    ),
    "timed by events": (
        "start, end = (torch.cuda.Event(enable_timing=True) for _ in 'ab')",
        "start.record(); end.record(); end.synchronize(); taken = start.elapsed_time(end)",
        "taken >= 0",
    ),
}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_guarded_is_plain(request, running, name):
    if name in ("sparse", "timed by events"):
        request.getfixturevalue("card")
    before, cell, shown = NOTEBOOKS[name]
    start = "import torch; torch.manual_seed(0)"
    guarded = running.assert_same("cuda", [start, before], [cell], f"print({shown})")
    assert [outcome.stderr for outcome in guarded] == ["", ""]
