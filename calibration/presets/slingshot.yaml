format: gpu-emulator-calibration
version: 1
notes: [Fitted to sweeps from boeschf/nccl-benchmark-on-alps-2025@897cff44.]
network_model: {start_seconds: 0.000164, hop_seconds: 8.65e-06, ring_hop_seconds: 1.06e-05, efficiency: 0.885, tree_share: 0.694,
  pipeline_fill: 1.15}
