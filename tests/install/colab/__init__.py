"""A stand-in for `google.colab`, with those of its overrides that lie on a guarded cell's way."""
