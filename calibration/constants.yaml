device:
  kernel_seconds:
    value: 6.26e-06
    unit: s
    meaning: the least device time of a kernel, the gap before it included
    source: fitted to calibration/runs by `make fit`
    prior: 3.0e-06
    range:
    - 1.0e-06
    - 1.0e-05
  tiled_ramp_seconds:
    value: 6.23e-05
    unit: s
    meaning: arithmetic time at which a matmul or convolution fills half of the GPU
    source: fitted to calibration/runs by `make fit`
    prior: 1.0e-05
    range:
    - 1.0e-06
    - 0.0001
  streaming_efficiency:
    value: 0.853
    unit: share of peak
    meaning: memory bandwidth that an element-wise kernel reaches
    source: fitted to calibration/runs by `make fit`
    prior: 0.88
    range:
    - 0.7
    - 0.95
  matmul_efficiency:
    value: 0.954
    unit: share of peak
    meaning: matmul on the ordinary cores
    source: fitted to calibration/runs by `make fit`
    prior: 0.9
    range:
    - 0.6
    - 1.05
  tensor_matmul_efficiency:
    value: 1.07
    unit: share of peak
    meaning: matmul on tensor cores; cards often clock above their rated boost
    source: fitted to calibration/runs by `make fit`
    prior: 0.9
    range:
    - 0.5
    - 1.2
  convolution_efficiency:
    value: 2.28
    unit: share of peak
    meaning: stride-1 spatial convolution on the ordinary cores; Winograd takes it past 1
    source: fitted to calibration/runs by `make fit`
    prior: 1.3
    range:
    - 0.5
    - 3.0
  pointwise_efficiency:
    value: 0.893
    unit: share of peak
    meaning: 1x1, strided and grouped convolution on the ordinary cores
    source: fitted to calibration/runs by `make fit`
    prior: 0.8
    range:
    - 0.4
    - 1.2
  depthwise_efficiency:
    value: 0.16
    unit: share of peak
    meaning: depthwise convolution, which never uses tensor cores
    source: fitted to calibration/runs by `make fit`
    prior: 0.1
    range:
    - 0.01
    - 0.6
  tensor_convolution_efficiency:
    value: 1.27
    unit: share of peak
    meaning: convolution on tensor cores
    source: fitted to calibration/runs by `make fit`
    prior: 0.9
    range:
    - 0.5
    - 1.3
  fp64_efficiency:
    value: 0.848
    unit: share of peak
    meaning: matmul and convolution in fp64
    source: fitted to calibration/runs by `make fit`
    prior: 0.7
    range:
    - 0.3
    - 1.0
  attention_share:
    value: 0.438
    unit: share of matmul's rate
    meaning: fused attention on the ordinary cores
    source: fitted to calibration/runs by `make fit`
    prior: 0.45
    range:
    - 0.25
    - 0.8
  recurrent_share:
    value: 1.0
    unit: share of matmul's rate
    meaning: cuDNN's recurrent layers, one time step after another
    source: fitted to calibration/runs by `make fit`
    prior: 0.7
    range:
    - 0.2
    - 1.0
  tile_channels:
    value: 6.05
    unit: channels
    meaning: channels per group at which a convolution on the ordinary cores runs at half its rate
    source: fitted to calibration/runs by `make fit`
    prior: 8.0
    range:
    - 0.5
    - 64.0
  tensor_tile_channels:
    value: 7.34
    unit: channels
    meaning: the same on tensor cores
    source: fitted to calibration/runs by `make fit`
    prior: 16.0
    range:
    - 1.0
    - 128.0
  tile_flops_per_element:
    value: 1360.0
    unit: FLOP
    meaning: arithmetic done per element that a tiled kernel fetches again from memory
    source: fitted to calibration/runs by `make fit`
    prior: 2000.0
    range:
    - 200.0
    - 20000.0
  tiled_bandwidth_share:
    value: 0.571
    unit: share of the streaming rate
    meaning: a matmul or convolution that memory bounds
    source: fitted to calibration/runs by `make fit`
    prior: 0.7
    range:
    - 0.3
    - 1.0
  depthwise_bandwidth_share:
    value: 0.107
    unit: share of the streaming rate
    meaning: depthwise convolution
    source: fitted to calibration/runs by `make fit`
    prior: 0.3
    range:
    - 0.05
    - 1.0
  batch_norm_bandwidth_share:
    value: 0.711
    unit: share of the streaming rate
    meaning: batch norm, which reads its input twice
    source: fitted to calibration/runs by `make fit`
    prior: 0.65
    range:
    - 0.3
    - 1.0
  channels_last_batch_norm_bandwidth_share:
    value: 0.832
    unit: share of the streaming rate
    meaning: batch norm in channels-last
    source: fitted to calibration/runs by `make fit`
    prior: 0.65
    range:
    - 0.3
    - 1.0
  pooling_bandwidth_share:
    value: 0.304
    unit: share of the streaming rate
    meaning: pooling
    source: fitted to calibration/runs by `make fit`
    prior: 0.4
    range:
    - 0.08
    - 1.0
  reduction_bandwidth_share:
    value: 0.382
    unit: share of the streaming rate
    meaning: layer norm, softmax and sums
    source: fitted to calibration/runs by `make fit`
    prior: 0.6
    range:
    - 0.15
    - 1.0
  copy_bandwidth_share:
    value: 0.496
    unit: share of the streaming rate
    meaning: concatenations and strided copies
    source: fitted to calibration/runs by `make fit`
    prior: 0.7
    range:
    - 0.15
    - 1.0
  reorder_bandwidth_share:
    value: 1.13
    unit: share of the streaming rate
    meaning: reorders, as if every operand and result were transposed; cuDNN skips some
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 2.0
  kepler_efficiency:
    value: 0.666
    unit: factor
    meaning: Kepler GPUs against Ampere, on all kernels
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 1.3
  maxwell_efficiency:
    value: 0.832
    unit: factor
    meaning: Maxwell GPUs against Ampere, on all kernels
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 1.3
  pascal_efficiency:
    value: 0.883
    unit: factor
    meaning: Pascal GPUs against Ampere, on all kernels
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 1.3
  volta_efficiency:
    value: 1.08
    unit: factor
    meaning: Volta GPUs against Ampere, on all kernels
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 1.3
  turing_efficiency:
    value: 0.902
    unit: factor
    meaning: Turing GPUs against Ampere, on all kernels
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 1.3
  ada_efficiency:
    value: 0.928
    unit: factor
    meaning: Ada GPUs against Ampere, on all kernels
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 1.3
  hopper_efficiency:
    value: 0.917
    unit: factor
    meaning: Hopper GPUs against Ampere, on all kernels
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.5
    - 1.3
  fill_elements:
    value: 2720.0
    unit: elements
    meaning: activation size at which a matmul or convolution reaches half its rate, per 10 TFLOP/s of fp32
    source: fitted to calibration/runs by `make fit`
    prior: 20000.0
    range:
    - 500.0
    - 1000000.0
  cache_saving:
    value: 0.788
    unit: share
    meaning: of its memory time, that a kernel saves when its tensors fit in the L2 cache
    source: fitted to calibration/runs by `make fit`
    prior: 0.5
    range:
    - 0.1
    - 0.85
  tf32_reorder_share:
    value: 0.49
    unit: share
    meaning: of those reorders, that cuDNN makes in TF32, where more of its kernels read NCHW
    source: fitted to calibration/runs by `make fit`
    prior: 0.7
    range:
    - 0.1
    - 1.2
  flash_attention_share:
    value: 0.6
    unit: share of matmul's rate
    meaning: fused attention in 16 bits
    source: 'general knowledge, unchecked: FlashAttention-2 reaches 50 to 70% of the peak of an A100'
  clocks_above:
    value: 1.16
    unit: factor
    meaning: the clock of a consumer card under load, against its rated boost
    source: fitted to calibration/runs by `make fit`
    prior: 1.1
    range:
    - 1.0
    - 1.16
  clocks_capped:
    value: 0.581
    unit: factor
    meaning: the same for a card that its power limit holds back
    source: fitted to calibration/runs by `make fit`
    prior: 0.7
    range:
    - 0.45
    - 1.0
  cudnn_depthwise_bandwidth_share:
    value: 0.498
    unit: share of the streaming rate
    meaning: depthwise convolution in 16 bits or channels-last, which cuDNN runs
    source: fitted to calibration/runs by `make fit`
    prior: 0.4
    range:
    - 0.08
    - 1.0
  tf32_attention_share:
    value: 0.0901
    unit: share of matmul's rate
    meaning: fused attention in TF32
    source: fitted to calibration/runs by `make fit`
    prior: 0.2
    range:
    - 0.08
    - 0.6
  tensor_grouped_share:
    value: 0.443
    unit: share
    meaning: of that, which a grouped convolution reaches
    source: fitted to calibration/runs by `make fit`
    prior: 0.5
    range:
    - 0.05
    - 1.0
host:
  launch_seconds:
    value: 7.0e-06
    unit: s
    meaning: host time of one small element-wise operator on a current CPU and PyTorch; the unit `launches`
    source: general knowledge, unchecked; it only sets the unit, as the fit scales everything that uses it
  yearly_slowdown:
    value: 0.157
    unit: per year
    meaning: 'log of host time, per year that the GPU predates 2023 (up to 4): older GPUs sit in older hosts'
    source: fitted to calibration/runs by `make fit`
    prior: 0.17
    range:
    - 0.13
    - 0.25
  module_call_launches:
    value: 0.649
    unit: launches
    meaning: Python time of one nn.Module call
    source: fitted to calibration/runs by `make fit`
    prior: 0.6
    range:
    - 0.1
    - 3.0
  binding_launches:
    value: 0.3
    unit: launches
    meaning: the part of an operator's call that holds the GIL
    source: fitted to calibration/runs by `make fit`
    prior: 0.3
    range:
    - 0.05
    - 1.5
  view_launches:
    value: 0.328
    unit: launches
    meaning: an operator that launches no kernel
    source: fitted to calibration/runs by `make fit`
    prior: 0.4
    range:
    - 0.1
    - 1.5
  kernel_launches:
    value: 0.5
    unit: launches
    meaning: each further kernel of one operator
    source: 'general knowledge, unchecked: cudaLaunchKernel takes 3 to 4 us'
  convolution_launches:
    value: 11.1
    unit: launches
    meaning: a convolution through cuDNN
    source: fitted to calibration/runs by `make fit`
    prior: 6.0
    range:
    - 2.0
    - 15.0
  normalization_launches:
    value: 3.07
    unit: launches
    meaning: a batch or layer norm
    source: fitted to calibration/runs by `make fit`
    prior: 3.0
    range:
    - 1.0
    - 12.0
  matmul_launches:
    value: 2.5
    unit: launches
    meaning: a matmul or fused attention
    source: fitted to calibration/runs by `make fit`
    prior: 2.5
    range:
    - 1.0
    - 10.0
  backward_factor:
    value: 0.8
    unit: factor
    meaning: host time of a backward operator against a forward one
    source: fitted to calibration/runs by `make fit`
    prior: 1.0
    range:
    - 0.4
    - 3.0
  optimizer_launches:
    value: 0.345
    unit: launches
    meaning: per parameter tensor and optimizer operator
    source: fitted to calibration/runs by `make fit`
    prior: 0.4
    range:
    - 0.05
    - 2.0
parallel:
  walk_seconds:
    value: 1.9e-05
    unit: s
    meaning: 'DataParallel, per module: checking devices and walking the tree'
    source: fitted to calibration/runs by `make fit`, from a prior timed with PyTorch 2.14 on a 2.4 GHz EPYC
    prior: 1.6e-05
    range:
    - 8.0e-06
    - 3.2e-05
  clone_seconds:
    value: 1.99e-05
    unit: s
    meaning: 'DataParallel, per module and replica: the shallow copy'
    source: fitted to calibration/runs by `make fit`, from a prior timed with PyTorch 2.14 on a 2.4 GHz EPYC
    prior: 1.3e-05
    range:
    - 6.5e-06
    - 2.6e-05
  attach_seconds:
    value: 5.87e-06
    unit: s
    meaning: 'DataParallel, per parameter or buffer and replica: setting it on the copy'
    source: fitted to calibration/runs by `make fit`, from a prior timed with PyTorch 2.14 on a 2.4 GHz EPYC
    prior: 5.0e-06
    range:
    - 2.5e-06
    - 1.0e-05
  thread_seconds:
    value: 0.00015
    unit: s
    meaning: starting and joining one thread
    source: general knowledge, unchecked; `make calibrate` measures it
  gil_handoff_seconds:
    value: 1.2e-05
    unit: s
    meaning: passing the GIL from one thread to another
    source: fitted to calibration/runs by `make fit`
    prior: 8.0e-06
    range:
    - 1.0e-06
    - 4.0e-05
  backward_contention:
    value: 0.0817
    unit: factor per thread
    meaning: how much each further autograd thread slows the others, on the driver's and allocator's locks
    source: fitted to calibration/runs by `make fit`
    prior: 0.1
    range:
    - 0.005
    - 1.0
  group_launches:
    value: 3.08
    unit: launches
    meaning: 'DataParallel, per device: flattening and sending one group'
    source: fitted to calibration/runs by `make fit`
    prior: 3.0
    range:
    - 0.5
    - 20.0
  broadcast_tensor_launches:
    value: 0.23
    unit: launches
    meaning: 'DataParallel, per device: one tensor''s view of a broadcast'
    source: fitted to calibration/runs by `make fit`
    prior: 0.3
    range:
    - 0.05
    - 2.0
  reduce_tensor_launches:
    value: 0.523
    unit: launches
    meaning: 'DataParallel, per device: one tensor''s part in a reduce'
    source: fitted to calibration/runs by `make fit`
    prior: 0.5
    range:
    - 0.05
    - 3.0
  collective_launches:
    value: 6.0
    unit: launches
    meaning: launching a collective through a process group
    source: fitted to calibration/runs by `make fit`
    prior: 6.0
    range:
    - 2.0
    - 30.0
  bucket_copy_launches:
    value: 0.557
    unit: launches
    meaning: 'DDP: copying one gradient or buffer out of its bucket'
    source: fitted to calibration/runs by `make fit`
    prior: 0.8
    range:
    - 0.2
    - 3.0
  graph_walk_launches:
    value: 0.05
    unit: launches
    meaning: 'DDP: visiting one operator in the search for unused parameters'
    source: general knowledge, unchecked
  sync_batchnorm_launches:
    value: 12.0
    unit: launches
    meaning: SyncBatchNorm's further operators, per layer and direction
    source: counted in torch/nn/modules/_functions.py
  shard_unit_launches:
    value: 42.1
    unit: launches
    meaning: FSDP's hooks, per unit and collective
    source: fitted to calibration/runs by `make fit`
    prior: 30.0
    range:
    - 5.0
    - 120.0
  shard_tensor_launches:
    value: 2.15
    unit: launches
    meaning: FSDP's hooks, per parameter and collective
    source: fitted to calibration/runs by `make fit`
    prior: 2.0
    range:
    - 0.3
    - 10.0
  jitter:
    value: 0.00609
    unit: share
    meaning: standard deviation of compute time between GPUs and steps
    source: fitted to calibration/runs by `make fit`
    prior: 0.01
    range:
    - 0.001
    - 0.08
  nvlink_efficiency:
    value: 0.751
    unit: share
    meaning: of the preset's speed, that DDP's and FSDP's collectives reach over NVLink or xGMI beside training
    source: fitted to calibration/runs by `make fit`
    prior: 0.9
    range:
    - 0.3
    - 1.3
  pcie3_efficiency:
    value: 0.938
    unit: share
    meaning: the same over PCIe 3
    source: fitted to calibration/runs by `make fit`
    prior: 0.9
    range:
    - 0.3
    - 1.5
  pcie4_efficiency:
    value: 0.55
    unit: share
    meaning: the same over PCIe 4 and later, where the CPU and its memory hold transfers back more
    source: fitted to calibration/runs by `make fit`
    prior: 0.9
    range:
    - 0.3
    - 1.5
  network_efficiency:
    value: 1.03
    unit: share
    meaning: the same between nodes
    source: fitted to calibration/runs by `make fit`
    prior: 0.9
    range:
    - 0.3
    - 1.5
  nvlink_slowdown:
    value: 0.414
    unit: share
    meaning: of its rate, that compute loses beside a collective over NVLink or xGMI
    source: fitted to calibration/runs by `make fit`
    prior: 0.3
    range:
    - 0.02
    - 0.95
  pcie_slowdown:
    value: 0.113
    unit: share
    meaning: the same over PCIe with P2P
    source: fitted to calibration/runs by `make fit`
    prior: 0.3
    range:
    - 0.02
    - 0.95
  host_memory_slowdown:
    value: 0.453
    unit: share
    meaning: the same through host memory
    source: fitted to calibration/runs by `make fit`
    prior: 0.3
    range:
    - 0.02
    - 0.95
  network_slowdown:
    value: 0.2
    unit: share
    meaning: the same between nodes
    source: fitted to calibration/runs by `make fit`
    prior: 0.2
    range:
    - 0.02
    - 0.95
  python_exponent:
    value: 0.301
    unit: exponent
    meaning: DataParallel's Python costs grow as this power of the host's launch time
    source: fitted to calibration/runs by `make fit`
    prior: 0.7
    range:
    - 0.15
    - 1.1
  copy_launches:
    value: 3.0
    unit: launches
    meaning: a copy between devices, with its events
    source: fitted to calibration/runs by `make fit`
    prior: 3.0
    range:
    - 1.0
    - 20.0
  consumer_jitter:
    value: 0.0201
    unit: share
    meaning: the same for consumer cards, whose boost follows each one's heat
    source: fitted to calibration/runs by `make fit`
    prior: 0.02
    range:
    - 0.004
    - 0.1
spread:
  host:
    value: 0.33
    unit: log spread
    meaning: host speed between machines
    source: set from the residuals of the runs in calibration/runs
  device:
    value: 0.19
    unit: log spread
    meaning: the roofline's error
    source: set from the residuals of the runs in calibration/runs
  family_device:
    value: 0.45
    unit: log spread
    meaning: the same for a generic family, or on a CPU
    source: a judgement; no published run tests it
  calibrated_host:
    value: 0.2
    unit: log spread
    meaning: host time, given a calibration
    source: a judgement; no published run tests it
  measured_host:
    value: 0.08
    unit: log spread
    meaning: host time, given a recorded trace
    source: a judgement; no published run tests it
  measured_device:
    value: 0.02
    unit: log spread
    meaning: device time, given a recorded trace
    source: a judgement; no published run tests it
  batch_doubling:
    value: 0.05
    unit: log spread
    meaning: device time, per doubling of batch or input size away from a measurement
    source: set from the residuals of the runs in calibration/runs
  python:
    value: 0.15
    unit: log spread
    meaning: the Python and thread costs of DataParallel and FSDP
    source: set from the residuals of the runs in calibration/runs
  calibrated_python:
    value: 0.1
    unit: log spread
    meaning: the same, given a calibration
    source: a judgement; no published run tests it
  nvlink:
    value: 0.3
    unit: log spread
    meaning: a preset of NVLink or xGMI
    source: set from the residuals of the runs in calibration/runs
  pcie:
    value: 0.5
    unit: log spread
    meaning: a preset of PCIe with P2P
    source: set from the residuals of the runs in calibration/runs
  host_memory:
    value: 0.5
    unit: log spread
    meaning: a preset without P2P
    source: set from the residuals of the runs in calibration/runs
  rdma:
    value: 0.45
    unit: log spread
    meaning: a preset of an RDMA network
    source: set from the residuals of the runs in calibration/runs
  tcp:
    value: 0.6
    unit: log spread
    meaning: a preset of plain TCP
    source: a judgement; no published run tests it
  measured_link:
    value: 0.1
    unit: log spread
    meaning: a link that was measured or given
    source: a judgement; no published run tests it
  fitted_link:
    value: 0.15
    unit: log spread
    meaning: a link that was fitted to past runs
    source: set from the residuals of the runs in calibration/runs
  link_doubling:
    value: 0.1
    unit: log spread
    meaning: added per doubling of GPUs or nodes beyond any measurement
    source: a judgement; no published run tests it
  jitter:
    value: 0.012
    unit: log spread
    meaning: how much GPUs differ from one another
    source: set from the residuals of the runs in calibration/runs
  loader:
    value: 0.05
    unit: log spread
    meaning: the loader's time per sample
    source: a judgement; no published run tests it
  floor:
    value: 0.009
    unit: log spread
    meaning: two runs of one benchmark on one machine
    source: set from the residuals of the runs in calibration/runs
  multiplier:
    value: 2.0
    unit: factor
    meaning: from one standard deviation to the 90% interval
    source: sized by `make fit` on machines left out of the fit
  what_if:
    value: 0.05
    unit: log spread
    meaning: added to device time under a method or schedule
    source: a judgement; no published run tests it
  derived_link:
    value: 0.2
    unit: log spread
    meaning: a collective or GPU count that is derived from another that was measured
    source: a judgement; no published run tests it
  latency:
    value: 1.5
    unit: log spread
    meaning: 'a link''s latency in training, before `calibrate --runs`: sockets and containers raise it a hundredfold'
    source: a judgement
  overlap:
    value: 0.8
    unit: log spread
    meaning: the odds of the slowdown beside a collective; half of it, given a calibration
    source: set from the residuals of the runs in calibration/runs
  consumer_jitter:
    value: 0.035
    unit: log spread
    meaning: the same for consumer cards
    source: set from the residuals of the runs in calibration/runs
overhead:
  plan_seconds:
    value: 0.001
    unit: s
    meaning: creating one convolution's plan, once per new shape
    source: general knowledge, unchecked; cudnn.benchmark=True costs far more
  worker_start_seconds:
    value: 0.015
    unit: s
    meaning: forking one loader worker, at each epoch
    source: general knowledge, unchecked
  context_bytes:
    value: 600000000.0
    unit: bytes
    meaning: the CUDA context and libraries
    source: general knowledge, unchecked
  communicator_bytes:
    value: 400000000.0
    unit: bytes
    meaning: NCCL's buffers
    source: general knowledge, unchecked
  allocator_share:
    value: 0.05
    unit: share
    meaning: memory that the caching allocator reserves but cannot use
    source: general knowledge, unchecked
