"""How PyTorch plays a workload on several devices, one strategy a file."""
