"""Puts our kernels behind NumPy's and SciPy's products, for programs that do not know it."""
