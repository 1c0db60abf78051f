"""Emulation inside a running training loop."""
