format: gpu-emulator-calibration
version: 1
topology: {gpus: 8, form: xgmi, nvlink_generation: 3, nvlink_bandwidth: 448000000000.0}
curves:
- op: allreduce
  gpus: 8
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.55e-05, 1.55e-05, 1.55e-05, 1.75e-05, 2.73e-05, 2.84e-05, 3.67e-05, 5.3e-05, 8.48e-05, 0.00015, 0.000246,
    0.000432, 0.0008, 0.00303, 0.0238]
  source: hisohara/ai-scripts@7b8b1ec2
