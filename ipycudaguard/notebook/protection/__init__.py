"""Checks the CUDA launches of plain cells, from the first use of CUDA and with no magic."""
