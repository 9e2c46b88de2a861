"""Block-sparse matrices: their layouts, conversions, files and products."""
