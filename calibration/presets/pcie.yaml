format: gpu-emulator-calibration
version: 1
notes: ['The sweeps'' rings run at 0.72 of a pinned copy on 2 GPUs, and 0.49 on more.']
topology: {form: pcie, pcie_generation: 4, p2p: true}
curves:
- op: allreduce
  gpus: 2
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.16e-05, 1.29e-05, 1.77e-05, 3.67e-05, 5.57e-05, 8.41e-05, 0.000143, 0.000264, 0.000481, 0.00092, 0.00181,
    0.00359, 0.00716, 0.0286, 0.229]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 4
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.89e-05, 2.11e-05, 3.29e-05, 7.28e-05, 9.79e-05, 0.000164, 0.000292, 0.000529, 0.00101, 0.00198, 0.00394,
    0.00785, 0.0157, 0.0627, 0.501]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 8
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [3.33e-05, 3.57e-05, 5.02e-05, 9.79e-05, 0.000137, 0.000218, 0.000378, 0.000624, 0.00118, 0.00232, 0.00461,
    0.00917, 0.0183, 0.0731, 0.585]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
