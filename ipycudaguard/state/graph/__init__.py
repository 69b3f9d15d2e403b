"""Copies object graphs between processes, and applies changes to the originals in place."""
