format: gpu-emulator-calibration
version: 1
notes: [Fitted to sweeps from zarzen/nccl-tests@150149d2.]
network_model: {start_seconds: 0.000164, hop_seconds: 5.3e-05, ring_hop_seconds: 5.38e-05, efficiency: 0.956, tree_share: 0.694,
  pipeline_fill: 1.15, host_bandwidth: 9050000000.0}
