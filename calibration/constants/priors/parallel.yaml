# What only several devices pay. Written by hand.
# `value` is the prior of a constant that has a `range`: `make fit` starts there, and writes ../fitted/.
walk_seconds:
  value: 1.6e-05
  range: [8.0e-06, 3.2e-05]
  unit: s
  meaning: 'DataParallel, per module: checking devices and walking the tree'
  source: calibration/gpu/replicas.csv; the prior was timed with PyTorch 2.14 on a 2.4 GHz EPYC
clone_seconds:
  value: 1.3e-05
  range: [6.5e-06, 2.6e-05]
  unit: s
  meaning: 'DataParallel, per module and replica: the shallow copy'
  source: calibration/gpu/replicas.csv; the prior was timed with PyTorch 2.14 on a 2.4 GHz EPYC
attach_seconds:
  value: 5.0e-06
  range: [2.5e-06, 1.0e-05]
  unit: s
  meaning: 'DataParallel, per parameter or buffer and replica: setting it on the copy'
  source: calibration/gpu/replicas.csv; the prior was timed with PyTorch 2.14 on a 2.4 GHz EPYC
thread_seconds:
  value: 0.00028
  unit: s
  meaning: starting and joining one thread
  source: '`make calibrate` measured 0.23 and 0.35 ms on two hosts of about the usual speed'
hopper_replan_seconds:
  value: 0.0021
  range: [0.0007, 0.006]
  unit: s
  meaning: 'DataParallel from PyTorch 2.1 on, per distinct convolution: planning it again in a new thread, on an H100 or H200'
  source: calibration/gpu/replicas.csv; the prior is what `make calibrate` measured on two of those hosts
replan_seconds:
  value: 0.0011
  range: [0.0004, 0.003]
  unit: s
  meaning: the same on any other GPU
  source: a judgement, midway in logs between that prior and 0.4 to 0.7 ms on an L4 (pytorch/pytorch issue 191617)
half_replan_factor:
  value: 1.1
  range: [0.7, 2]
  unit: factor
  meaning: planning a 16-bit convolution, which has more kernels to choose from, against a 32-bit one
  source: calibration/gpu/replicas.csv
gil_handoff_seconds:
  value: 6.7e-06
  unit: s
  meaning: passing the GIL from one thread to another, as `make calibrate` measures it on one small operator
  source: 5.8 and 7.6 us on two hosts of about the usual speed
handoff_factor:
  value: 1.5
  range: [0.5, 5]
  unit: factor
  meaning: a hand-off inside a real forward pass, against that
  source: calibration/gpu/replicas.csv
old_handoff_factor:
  value: 1.5
  range: [0.5, 5]
  unit: factor
  meaning: the same before PyTorch 2.0
  source: a judgement
old_replicate_factor:
  value: 1.2
  range: [0.5, 3]
  unit: factor
  meaning: before PyTorch 2.0, replicate's Python against today's; those releases ran on slower interpreters
  source: a judgement
backward_contention:
  value: 0.1
  range: [0.005, 1]
  unit: factor per thread
  meaning: how much each further autograd thread slows the others, on the driver's and allocator's locks
  source: a judgement
group_launches:
  value: 3
  range: [0.5, 20]
  unit: launches
  meaning: 'DataParallel, per device: flattening and sending one group'
  source: a judgement
broadcast_tensor_launches:
  value: 0.3
  unit: launches
  meaning: 'DataParallel, per device: one tensor''s view of a broadcast'
  source: a judgement; the runs say next to nothing about it
reduce_tensor_launches:
  value: 0.5
  range: [0.05, 3]
  unit: launches
  meaning: 'DataParallel, per device: one tensor''s part in a reduce'
  source: a judgement
collective_launches:
  value: 6
  unit: launches
  meaning: launching a collective through a process group
  source: a judgement; the runs say next to nothing about it
bucket_copy_launches:
  value: 0.8
  range: [0.2, 3]
  unit: launches
  meaning: 'DDP: copying one gradient or buffer out of its bucket'
  source: a judgement
graph_walk_launches:
  value: 0.05
  unit: launches
  meaning: 'DDP: visiting one operator in the search for unused parameters'
  source: general knowledge, unchecked
sync_batchnorm_launches:
  value: 12
  unit: launches
  meaning: SyncBatchNorm's further operators, per layer and direction
  source: counted in torch/nn/modules/_functions.py
shard_unit_launches:
  value: 60
  range: [15, 240]
  unit: launches
  meaning: FSDP's hooks, per unit and collective
  source: calibration/gpu/one-rank.csv
shard_tensor_launches:
  value: 2
  range: [0.3, 10]
  unit: launches
  meaning: FSDP's hooks, per parameter and collective
  source: calibration/gpu/one-rank.csv
jitter:
  value: 0.01
  range: [0.001, 0.08]
  unit: share
  meaning: standard deviation of compute time between GPUs and steps
  source: a judgement
nvlink_efficiency:
  value: 0.9
  range: [0.3, 1]
  unit: share
  meaning: of the curve's speed, that DDP's and FSDP's collectives reach over NVLink or xGMI beside training
  source: a judgement
pcie_efficiency:
  value: 0.88
  range: [0.75, 1]
  unit: share
  meaning: the same over PCIe, with or without P2P
  source: FSDP steps on four L40Ss that are nearly all traffic reach 0.86. Overlapped runs cannot tell it from the slowdown
crowded_host_efficiency:
  value: 0.8
  range: [0.3, 1]
  unit: share
  meaning: of `pcie_efficiency`, that is left when more than two GPUs send through host memory
  source: a judgement; the runs of this kind are from three hosts, and none of them has a sweep
network_efficiency:
  value: 0.9
  range: [0.3, 1]
  unit: share
  meaning: the same between nodes
  source: a judgement
nvlink_slowdown:
  value: 0.3
  range: [0.02, 0.95]
  unit: share
  meaning: of its rate, that compute loses beside a collective over NVLink or xGMI
  source: a judgement
pcie_slowdown:
  value: 0.3
  range: [0.02, 0.95]
  unit: share
  meaning: the same over PCIe with P2P
  source: a judgement
host_memory_slowdown:
  value: 0.3
  range: [0.02, 0.95]
  unit: share
  meaning: the same through host memory
  source: a judgement
network_slowdown:
  value: 0.2
  range: [0.02, 0.95]
  unit: share
  meaning: the same between nodes
  source: a judgement
copy_launches:
  value: 3
  unit: launches
  meaning: a copy between devices, with its events
  source: a judgement; the runs say next to nothing about it
consumer_jitter:
  value: 0.02
  range: [0.004, 0.1]
  unit: share
  meaning: the same for consumer cards, whose boost follows each one's heat
  source: a judgement
host_optimizer_bandwidth:
  value: 4.0e+10
  unit: bytes/s
  meaning: memory traffic of a one-GPU node's CPUs in an offloaded optimizer step; it grows as the root of the GPUs
  source: general knowledge, unchecked; 20e9 on a desktop to 100e9 on two server sockets
adapter_unit_launches:
  value: 90
  range: [20, 400]
  unit: launches
  meaning: FSDP's hooks for each LoRA matrix and collective, since PEFT's wrapping policy makes each a unit
  source: about what a block's hooks take, as in `shard_unit_launches`
zero_module_launches:
  value: 47
  unit: launches
  meaning: ZeRO-3's hooks in one pass, for each module that holds weights, with its gathers and the modules beside it
  source: benchmarks/zero_hooks.py, which times DeepSpeed 0.20 on a CPU and scales by FSDP2's hooks on an H100's host
zero_gradient_launches:
  value: 47
  unit: launches
  meaning: ZeRO-3's hooks for one trained tensor's gradient
  source: as `zero_module_launches`
zero_step_launches:
  value: 13
  unit: launches
  meaning: ZeRO-3's step, for each trained tensor, whose norm it takes and whose shard it points at the new weights
  source: gpu/deepspeed.csv, where the step phase took 16 for GPT-2 and 12 for Llama
zero_bucket_launches:
  value: 14
  unit: launches
  meaning: ZeRO-1's and ZeRO-2's Python for putting one gradient into a bucket
  source: gpu/deepspeed.csv, where the steps at 256 tokens say 8 to 22
node_jitter:
  value: 0.012
  range: [0.003, 0.05]
  unit: share
  meaning: standard deviation of compute time between a cluster's nodes; every step waits for the slowest
  source: a judgement
accumulation_share:
  value: 0.7
  range: [0.1, 1]
  unit: share
  meaning: of its time as a kernel alone, that adding to Megatron's gradient buffer costs inside a matmul
  source: a judgement
