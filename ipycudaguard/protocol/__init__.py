"""The messages between the kernel and its other processes. This is their only definition."""
