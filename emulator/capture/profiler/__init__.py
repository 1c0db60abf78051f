"""Imports torch.profiler files. It needs no torch."""
