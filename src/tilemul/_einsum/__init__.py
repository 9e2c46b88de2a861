"""Lowers an einsum to pairwise steps, for the CPU, the GPU and Dask alike."""
