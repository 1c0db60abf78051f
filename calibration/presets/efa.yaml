format: gpu-emulator-calibration
version: 1
notes: [Fitted to sweeps from aws-samples/aws-efa-eks@9d6557e1.]
network_model: {start_seconds: 0.000164, hop_seconds: 9.38e-06, ring_hop_seconds: 9.05e-06, efficiency: 0.885, tree_share: 0.694,
  pipeline_fill: 1.15}
