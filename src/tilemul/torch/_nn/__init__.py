"""Layers, and what changes them."""
