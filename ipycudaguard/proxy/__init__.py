"""Objects that cannot move stay in the kernel, and a guarded cell reaches them through proxies."""
