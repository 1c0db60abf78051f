"""torch.compile: Dynamo's regions, AOTAutograd's choice of what to save, and Inductor's fused kernels."""
