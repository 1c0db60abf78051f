format: gpu-emulator-calibration
version: 1
notes: ['Fitted to sweeps from NVIDIA/deepops@3957a42f, hisohara/ai-scripts@7b8b1ec2, google/dranet@7b7661a1.']
network_model: {start_seconds: 0.000164, hop_seconds: 5.8e-06, ring_hop_seconds: 9.1e-06, efficiency: 0.885, tree_share: 0.694,
  pipeline_fill: 1.15}
