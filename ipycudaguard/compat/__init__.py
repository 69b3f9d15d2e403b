"""Every private API of torch, IPython and CPython that we use. `probe.py` says how they fail."""
