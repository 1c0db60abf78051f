# Start-up and memory costs. Written by hand.
plan_seconds:
  value: 0.001
  unit: s
  meaning: creating one convolution's plan, once per new shape
  source: general knowledge, unchecked
worker_start_seconds:
  value: 0.015
  unit: s
  meaning: forking one loader worker, at each epoch
  source: general knowledge, unchecked
context_bytes:
  value: 6.0e+08
  unit: bytes
  meaning: the CUDA context and libraries
  source: general knowledge, unchecked
communicator_bytes:
  value: 4.0e+08
  unit: bytes
  meaning: NCCL's buffers
  source: general knowledge, unchecked
allocator_share:
  value: 0.02
  unit: share
  meaning: of the peak, that the caching allocator reserves but cannot use
  source: with split_block_share, the least error in the reserved memory of the H100 and H200 steps without convolutions
split_block_share:
  value: 0.5
  unit: share
  meaning: of the largest tensor that a step makes, that lies free inside a block and so cannot be returned
  source: as allocator_share. The 16-bit logits leave such a hole beside the 32-bit ones
convolution_spare_tensors:
  value: 2.5
  unit: count
  meaning: cuDNN's workspaces stay cached, and come to this many times the largest tensor
  source: the least error in the reserved memory of the H100 and H200 steps with convolutions
held_gathers_share:
  value: 1
  unit: share
  meaning: >-
    of one pass's activations, that the allocator reserves once more under sequence parallelism before PyTorch 2.8:
    record_stream kept each gathered tensor until the GPU had caught up with the host
  source: nanotron's and torchtitan's published runs reserved 0.7 to 1.2 times their activations more than they allocate
close_call_share:
  value: 0.1
  unit: share
  meaning: of the usable memory; a need that is nearer to it than this, on either side, makes the verdict a close call
  source: the published runs within it went either way; `make accuracy` counts them
