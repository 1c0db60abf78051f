format: gpu-emulator-calibration
version: 1
notes: [Not yet fitted to sweeps.]
network_model: {hop_seconds: 6.0e-05, efficiency: 0.88}
