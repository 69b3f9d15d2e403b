"""Checks in the Python processes that a script or a cell starts, and their reports."""
