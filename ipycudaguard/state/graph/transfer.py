"""Packs objects into a payload, and unpacks one."""

from collections.abc import Iterable, Sequence
from typing import Any

from ipycudaguard.state.graph.decode import Ask, Decoder
from ipycudaguard.state.graph.encode import Encoder
from ipycudaguard.state.graph.memory import BlobFile
from ipycudaguard.state.graph.payload import Payload
from ipycudaguard.state.graph.table import ObjectTable

Roots = Iterable[tuple[str, Any]]


def pack(
    table: ObjectTable, roots: Roots, blob_file: BlobFile, updated: Sequence[int] = ()
) -> Payload:
    """`roots` are labelled values, and `updated` the known objects whose state is sent again."""
    payload, owners = outline(table, roots, updated)
    for index in owners:
        add_bytes(table, index, payload, blob_file)
    return payload


def outline(table: ObjectTable, roots: Roots, updated: Sequence[int]) -> tuple[Payload, list[int]]:
    """A payload that still lacks its bytes, and the objects that own those."""
    encoder = Encoder(table)
    payload = encoder.payload
    payload.updates = list(updated)
    for label, value in roots:
        payload.add(label, encoder.root(label, value))
    for index in updated:
        encoder.update(index)
    with table.numbering():
        encoder.drain()
    table.owners |= encoder.owners
    return payload, list(encoder.owners)


def add_bytes(table: ObjectTable, index: int, payload: Payload, blob_file: BlobFile) -> bool:
    """Add an object's bytes, unless the other side has the same."""
    if blob := blob_file.put(table.memory(index), unless=table.digests.get(index)):
        payload.blobs[index], table.digests[index] = blob, blob.digest
    return blob is not None


def unpack(
    table: ObjectTable, payload: Payload, blob_file: BlobFile, ask: Ask | None = None
) -> tuple[list[Any], list[int]]:
    """The payload's values, and the indexes of the objects that it built or changed."""
    decoder = Decoder(table, payload, blob_file, ask)
    decoder.stage()
    return decoder.apply(), decoder.built + payload.updates
