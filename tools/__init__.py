"""Programs for developing tilemul."""
