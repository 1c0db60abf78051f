format: gpu-emulator-calibration
version: 1
topology: {gpus: 8, form: cube-mesh, nvlink_generation: 2, nvlink_bandwidth: 150000000000.0}
curves:
- op: allreduce
  gpus: 8
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [4.89e-05, 5.03e-05, 5.28e-05, 6.03e-05, 6.15e-05, 8.93e-05, 0.00012, 0.000147, 0.000204, 0.000324, 0.000551,
    0.000993, 0.00182, 0.00713, 0.0567]
  source: konnase/konnase.github.io@17cd9dfb
