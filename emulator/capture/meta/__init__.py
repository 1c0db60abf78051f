"""Captures a step on the meta device, without running it."""
