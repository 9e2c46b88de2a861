"""Runs a module's `forward` as native programs. See "Fused blocks" in docs/architecture.md."""
