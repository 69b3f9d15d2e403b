"""Imported modules: whose they are, how they have been patched, and what they give names to."""
