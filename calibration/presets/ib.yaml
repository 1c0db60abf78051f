format: gpu-emulator-calibration
version: 1
notes: [Not yet fitted to sweeps.]
network_model: {hop_seconds: 8.0e-06, efficiency: 0.94}
