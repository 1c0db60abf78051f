format: gpu-emulator-calibration
version: 1
notes: ['Rings run at 0.41 of a pinned copy on 2 GPUs, and 0.35 on more.']
topology: {form: pcie, pcie_generation: 4, p2p: false}
curves:
- op: allreduce
  gpus: 2
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.16e-05, 1.38e-05, 2.25e-05, 5.18e-05, 7.67e-05, 0.000128, 0.000236, 0.000426, 0.000808, 0.00158, 0.00314,
    0.00626, 0.0125, 0.05, 0.4]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 4
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.89e-05, 2.27e-05, 3.9e-05, 8.15e-05, 0.000123, 0.000217, 0.000383, 0.000714, 0.00138, 0.00274, 0.00545,
    0.0109, 0.0218, 0.0869, 0.695]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 8
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [3.34e-05, 3.75e-05, 5.86e-05, 0.000115, 0.000166, 0.000285, 0.000455, 0.000837, 0.00162, 0.00321, 0.00637,
    0.0127, 0.0254, 0.101, 0.811]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
