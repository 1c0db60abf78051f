"""Rewrites of a trace: each takes one and returns another."""
