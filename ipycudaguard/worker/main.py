"""Importing this makes a process ready to be a worker, and touches no CUDA driver."""

from ipycudaguard.worker import shell, streams

# Libraries look for a shell and take hold of the streams as they are imported, torch included.
streams.install()
shell.create()

from ipycudaguard.worker.server import prepare, serve  # noqa: E402

resemble = shell.resemble

__all__ = ["prepare", "resemble", "serve"]
