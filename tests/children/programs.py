"""Programs in files of their own, started as a user starts them."""

import os
import socket
import subprocess
import sys
import textwrap

import gpu

GUARD = ["-m", "ipycudaguard"]
# Ranks talk to each other on the loopback address only.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

# Rank 1 has a bad index in its second step, while rank 0 waits for it in a collective.
RANKS = """
import os, sys, torch, torch.distributed as dist
def train(device):
    dist.init_process_group("gloo")
    try:
        table = torch.nn.Embedding(4, 2).to(device)
        for step in range(3):
            ids = torch.tensor([1, 7 if step == 1 and dist.get_rank() == 1 else 2])
            rows = table(ids.to(device))
            dist.all_reduce(rows.detach().cpu())
    finally:
        dist.destroy_process_group()
def spawned(rank, port, device):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    train(device)
"""
RANKS_LINE = 8


def write(folder, name, source):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(textwrap.dedent(source).lstrip("\n"))


def python(folder, *arguments, device=None, env=(), **options):
    """`device` is "simulated" for a program that needs the simulator's own kernels."""
    launcher = gpu.launcher("cuda", device == "simulated") if device else [sys.executable]
    options = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    env = os.environ | ENVIRONMENT | dict(env)
    return subprocess.run([*launcher, *arguments], cwd=folder, env=env, timeout=240, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun():
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
