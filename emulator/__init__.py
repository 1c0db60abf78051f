"""Predict PyTorch training time on GPUs and interconnects that you do not have."""

__version__ = "0.1.0"
