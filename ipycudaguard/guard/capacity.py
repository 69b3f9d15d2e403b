"""Whether a cell's state fits the card and the host twice, found out before anything runs."""

import contextlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from ipycudaguard.compat import driver
from ipycudaguard.diagnose.health import has_context
from ipycudaguard.diagnose.memory.statistics import reserved
from ipycudaguard.guard import addresses
from ipycudaguard.report.error import GuardRefused
from ipycudaguard.report.memory import size
from ipycudaguard.report.messages import note
from ipycudaguard.state.graph import footprint
from ipycudaguard.state.graph.memory import HostMemory
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.table import ObjectTable

# The least that a CUDA context takes. A larger one is found out when the worker loads.
_CONTEXT = 256 << 20
_CGROUP = Path("/sys/fs/cgroup")


class NeedsLoan(Exception):
    """The worker's copy was expected to fit the card, and did not. Nothing has run."""


def largest(sizes: Counter[str], most: int = 4) -> str:
    listed = [f"`{name}` {size(count)}" for name, count in sizes.most_common(most)]
    return ", ".join(listed + [f"and {len(sizes) - most} more"] * (len(sizes) > most))


def must_lend(table: ObjectTable, lend: bool | None, worker_has_context: bool) -> bool:
    """Whether the worker's copy needs a loan that nobody has asked for. Refuses if it gets none."""
    for copy, free in () if lend else _too_large(table, worker_has_context):
        if lend is None and not (obstacle := _obstacle(table)):
            return True
        reason = f" {obstacle}" if lend is None else ""
        raise GuardRefused(note("gpu-too-full", copy=copy, free=size(free), reason=reason))
    return False


def may_lend_unasked(table: ObjectTable, lend: bool | None) -> bool:
    on_card = any(table.memory(index).device.startswith("cuda") for index in table.owners)
    return lend is None and on_card and not _obstacle(table)


def _obstacle(table: ObjectTable) -> str | None:
    storages = defaultdict[str, list[object]](list)
    for index in table.owners:
        # Only the storages that can be resized are ever lent.
        if table.memory(index).device.startswith("cuda") and table.objects[index].resizable():
            storages[table.root(index)].append(table.objects[index])
    return addresses.obstacle(storages)


def prepare_card(table: ObjectTable) -> None:
    if has_context():
        sys.modules["torch"].cuda.empty_cache()  # The worker cannot use what the kernel has cached.
        _refuse_managed(table)


def check_host(table: ObjectTable, payload: Payload, with_device: bool, cached: int) -> None:
    """Bytes on a GPU only pass through the host, unless they wait there `with_device`."""
    held = [i for i in table.owners if with_device or _is_host(table.memory(i).device)]
    need, free = sum(table.memory(index).size for index in held), host_memory() + cached
    # Sizing Python objects takes time, and the kernel's own size bounds what their atoms can take.
    most = 3 * psutil.Process().memory_info().rss + footprint.PER_RECORD * len(payload.records)
    if need + most <= free:
        return
    sizes = table.sizes(held) + footprint.by_variable(table, payload)
    if sizes.total() > max(free, 1 << 20):
        need_text, parts = size(sizes.total()), largest(sizes)
        raise GuardRefused(note("host-too-full", need=need_text, parts=parts, free=size(free)))


def check_loan(table: ObjectTable, sizes: dict[int, int], freed: int, has_context: bool) -> None:
    """The driver gets back only whole segments, so a loan may free less than was lent."""
    for copy, free in _too_large(table, has_context, sizes):
        lent = size(sum(sizes.values()))
        raise GuardRefused(
            note("loan-too-small", copy=copy, free=size(free), lent=lent, freed=size(freed))
        )


def kernels_share(table: ObjectTable) -> tuple[int, int]:
    """What the kernel holds on the cards, and how much of that a plain cell would have had free."""
    if not has_context():
        return 0, 0
    memories = (table.memory(index) for index in table.owners)
    copied = sum(memory.size for memory in memories if memory.device.startswith("cuda"))
    return reserved() + _CONTEXT, copied + _CONTEXT


def _too_large(
    table: ObjectTable, worker_has_context: bool, lent: dict[int, int] | None = None
) -> Iterator[tuple[str, int]]:
    """For each card that cannot hold the worker's copy: that copy in words, and what is free."""
    by_device: dict[str, Counter[str]] = defaultdict(Counter)
    for index in table.owners:
        if not _is_host((memory := table.memory(index)).device):
            by_device[memory.device][table.root(index)] += (lent or {}).get(index, memory.size)
    context = 0 if worker_has_context else _CONTEXT
    for device, sizes in by_device.items():
        if sizes.total() + context > (free := sys.modules["torch"].cuda.mem_get_info(device)[0]):
            copy = f"{size(sizes.total())} on {device} ({largest(sizes)})"
            yield copy + " and a CUDA context" * bool(context), free


def _is_host(device: str) -> bool:
    """A GPU with unified memory takes the host's, and calls none of the host's cache free."""
    if not device.startswith("cuda"):
        return True
    return bool(sys.modules["torch"].cuda.get_device_properties(device).is_integrated)


def _refuse_managed(table: ObjectTable) -> None:
    """Kernels can read a CPU tensor in managed memory, but would fault on the worker's copy."""
    for index in table.owners:
        memory = table.memory(index)
        if type(memory) is HostMemory and not memory.owned and driver.is_managed(memory.address):
            raise GuardRefused(note("managed-memory", name=table.root(index)))


def _memory_groups() -> Iterator[Path]:
    """This process's memory cgroup and its ancestors, in either version of the interface."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(name.lstrip("/"))
                yield from (_CGROUP / controllers / part for part in (group, *group.parents))


def _counters(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {name: int(count) for name, count in rows}


def group_free(group: Path) -> int | None:
    """What a cgroup may still take, counting the file cache that it can drop."""
    for limit, usage, cache in (
        ("memory.max", "memory.current", "inactive_file"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        with contextlib.suppress(OSError, ValueError):  # no such interface, or a limit of "max"
            free = int((group / limit).read_text()) - int((group / usage).read_text())
            return free + _counters(group / "memory.stat").get(cache, 0)
    return None


def host_memory() -> int:
    amounts = [amount for group in _memory_groups() if (amount := group_free(group)) is not None]
    return max(0, min([psutil.virtual_memory().available, *amounts]))
