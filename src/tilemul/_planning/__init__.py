"""Turns checked arguments into native calls, for arrays and CPU tensors alike."""
