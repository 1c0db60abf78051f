"""Traces that need no torch: the built-ins and the families."""
