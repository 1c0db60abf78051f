format: gpu-emulator-calibration
version: 1
notes: ['Fitted to sweeps from xxrjun/nccl-tests-cluster@455de4f8, NVIDIA/deepops@3957a42f.']
network_model: {start_seconds: 5.38e-05, hop_seconds: 5.59e-06, ring_hop_seconds: 8.6e-06, efficiency: 0.885, tree_share: 0.694,
  pipeline_fill: 1.15}
