# The host of the machine that deepspeed.csv was measured on, as `calibrate` timed it.
format: gpu-emulator-calibration
version: 1
gpu: h200
host: {launch_seconds: 1.16e-05}
