"""Puts tilemul's kernels behind NumPy's and SciPy's products, for programs that know nothing of it."""
