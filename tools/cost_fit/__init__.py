"""Fits the planner's cost model to this machine, and measures how well it chooses."""
