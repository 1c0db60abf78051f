# Launching operators on one device. Written by hand.
# `value` is the prior of a constant that has a `range`: `make fit` starts there, and writes ../fitted/.
launch_seconds:
  value: 7.0e-06
  unit: s
  meaning: host time of one small element-wise operator on a current CPU and PyTorch; the unit `launches`
  source: general knowledge, unchecked; it only sets the unit, as the fit scales everything that uses it
yearly_slowdown:
  value: 0.12
  range: [0.04, 0.3]
  unit: per year
  meaning: 'log of host time, per year that the GPU predates 2023 (up to 4): older GPUs sit in older hosts'
  source: a judgement
module_call_launches:
  value: 0.6
  range: [0.1, 3]
  unit: launches
  meaning: Python time of one nn.Module call
  source: a judgement
binding_launches:
  value: 0.3
  unit: launches
  meaning: the part of an operator's call that holds the GIL
  source: a judgement; the runs say next to nothing about it
view_launches:
  value: 0.4
  unit: launches
  meaning: an operator that launches no kernel
  source: a judgement; the runs say next to nothing about it
kernel_launches:
  value: 0.5
  unit: launches
  meaning: each further kernel of one operator
  source: 'general knowledge, unchecked: cudaLaunchKernel takes 3 to 4 us'
convolution_launches:
  value: 6
  range: [2, 20]
  unit: launches
  meaning: a convolution through cuDNN
  source: a judgement
normalization_launches:
  value: 3
  range: [1, 12]
  unit: launches
  meaning: a batch or layer norm
  source: a judgement
matmul_launches:
  value: 2.5
  unit: launches
  meaning: a matmul or fused attention
  source: a judgement; the runs say next to nothing about it
backward_factor:
  value: 1
  range: [0.4, 3]
  unit: factor
  meaning: host time of a backward operator against a forward one
  source: a judgement
optimizer_launches:
  value: 0.4
  range: [0.05, 2]
  unit: launches
  meaning: per parameter tensor and optimizer operator
  source: a judgement
eager_host_factor:
  value: 1.3
  range: [0.7, 3]
  unit: factor
  meaning: host time under transformers and torchtitan, over that of the same operators in a plain module
  source: a judgement
megatron_host_factor:
  value: 3.5
  range: [1.4, 9]
  unit: factor
  meaning: the same for Megatron's forward, whose every layer is a long Python function
  source: a judgement
megatron_backward_share:
  value: 0.8
  range: [0.3, 1.5]
  unit: share
  meaning: of that factor, for its backward
  source: a judgement
core_host_factor:
  value: 1.6
  range: [0.9, 2.9]
  unit: factor
  meaning: 'from PyTorch 2.1 on: what Megatron Core and Transformer Engine put on top of both'
  source: a judgement
trainer_tensor_launches:
  value: 3
  range: [0.7, 12]
  unit: launches
  meaning: Trainer's own Python, per parameter tensor and micro-batch, while the GPU is idle
  source: a judgement; model.train() and floating_point_ops each walk the whole model
