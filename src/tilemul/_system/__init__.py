"""Files, threads and the processor."""
