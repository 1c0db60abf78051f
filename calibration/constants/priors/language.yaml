# What only decoders read; emulator/scenario/tuned.py applies them. Written by hand.
# `value` is the prior of a constant that has a `range`: `make fit` starts there, and writes ../fitted/.
ampere_sustained_share:
  value: 1
  range: [0.8, 1.2]
  unit: share
  meaning: of the tensor cores' rate in the kernel table, that they keep up on a decoder's matmuls through a long run
  source: a judgement; a hot card holds lower clocks, and a decoder's shapes suit the tiles
hopper_sustained_share:
  value: 1
  range: [0.8, 1.2]
  unit: share
  meaning: the same
  source: a judgement
blackwell_sustained_share:
  value: 0.9
  range: [0.75, 1.08]
  unit: share
  meaning: the same
  source: the kernel table's large matmuls run at 1,100 TFLOP/s in a training benchmark, and at 1,460 in an inference one
tile_start_seconds:
  value: 1.5e-06
  range: [3.0e-07, 7.0e-06]
  unit: s
  meaning: inside a step, what a tile of 128 by 128 results takes to fill its pipeline and to write them
  source: a judgement; two or three round trips to memory
last_wave_elements:
  value: 8192
  range: [1000, 50000]
  unit: elements
  meaning: inside a step, the further results per multiprocessor that a matmul's last wave could have computed
  source: half of a tile of 128 by 128
attention_share:
  value: 0.95
  range: [0.6, 1.3]
  unit: share
  meaning: of fused attention's rate in kernel benchmarks, that it reaches on a model's strided tensors
  source: a judgement
first_flash_share:
  value: 0.5
  range: [0.3, 0.8]
  unit: share
  meaning: 'before PyTorch 2.1: the first FlashAttention and its Triton port, against FlashAttention-2'
  source: general knowledge, unchecked; FlashAttention-2 was announced as twice as fast
early_rocm_share:
  value: 0.7
  range: [0.45, 1]
  unit: share
  meaning: 'on AMD GPUs before PyTorch 2.3: rocBLAS on a model''s shapes, against its best shapes and hipBLASLt'
  source: general knowledge, unchecked; GPT training on Frontier reached 32 to 38% of the peak
fp8_share:
  value: 0.9
  range: [0.65, 1.15]
  unit: share
  meaning: the efficiency of cuBLASLt's fp8 matmuls over that of 16-bit ones
  source: the kernel table gives 0.85 for inference kernels, whose times include their casts
streaming_share:
  value: 0.9
  range: [0.55, 1.3]
  unit: share
  meaning: of a plain kernel's bandwidth, that a model's element-wise kernels reach; they broadcast, slice and mix types
  source: a judgement
row_kernel_share:
  value: 0.65
  range: [0.35, 1]
  unit: share
  meaning: of that, for norms, softmax, sums and casts, which here work on long rows
  source: a judgement; the kernel table and the CNNs give 0.4 to 0.5
foreach_share:
  value: 0.8
  range: [0.4, 1.2]
  unit: share
  meaning: of that, for an optimizer's multi-tensor kernels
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
adapter_unit_launches:
  value: 90
  range: [20, 400]
  unit: launches
  meaning: FSDP's hooks for each LoRA matrix and collective, since PEFT's wrapping policy makes each a unit
  source: twice `shard_unit_launches`, as FSDP1's hooks are longer than fully_shard's
trainer_tensor_launches:
  value: 3
  range: [0.7, 12]
  unit: launches
  meaning: Trainer's own Python, per parameter tensor and micro-batch, while the GPU is idle
  source: a judgement; model.train() and floating_point_ops each walk the whole model
node_jitter:
  value: 0.012
  range: [0.003, 0.05]
  unit: share
  meaning: standard deviation of compute time between a cluster's nodes; every step waits for the slowest
  source: a judgement
nvlink_efficiency:
  value: 0.95
  range: [0.6, 1.3]
  unit: share
  meaning: of the preset's speed, that collectives of tens of megabytes reach over NVLink or xGMI in training
  source: a judgement
pcie_efficiency:
  value: 1
  range: [0.6, 1.7]
  unit: share
  meaning: the same over PCIe
  source: a judgement
network_efficiency:
  value: 0.95
  range: [0.5, 1.4]
  unit: share
  meaning: the same between nodes
  source: a judgement
nvlink_slowdown:
  value: 0.25
  range: [0.05, 0.8]
  unit: share
  meaning: of their rate, that large matmuls lose beside a collective over NVLink or xGMI
  source: NCCL takes 16 to 32 of a GPU's 108 to 148 multiprocessors, and some of its memory bandwidth
network_slowdown:
  value: 0.12
  range: [0.03, 0.6]
  unit: share
  meaning: the same between nodes
  source: a judgement; NCCL uses fewer channels there
