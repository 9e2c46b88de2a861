"""The front for NumPy's arrays."""
