"""The kernel's side: guarding a cell, its history, replay and recovery."""
