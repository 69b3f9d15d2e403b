"""What runs in the worker: the cell, its output, and its proxies for what stayed behind."""
