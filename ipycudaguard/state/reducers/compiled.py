"""torch.compile wrappers and custom operators."""
