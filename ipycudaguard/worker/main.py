"""Importing this makes a process ready to be a worker, and touches no CUDA driver."""

from ipycudaguard.state.graph.payload import no_collection
from ipycudaguard.worker import shell, streams

# Libraries look for a shell and take hold of the streams as they are imported, torch included.
streams.install()
shell.create()

with no_collection():  # Nearly all that an import makes lives on.
    from ipycudaguard.worker.server import prepare, serve

resemble = shell.resemble

__all__ = ["prepare", "resemble", "serve"]
