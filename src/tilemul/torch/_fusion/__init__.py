"""Runs a module's `forward` as native programs. docs/architecture.md, "Fused blocks", has the plan."""
