"""The Triton back end of `tilemul.torch`: kernels, and the launchers that choose their tiles."""
