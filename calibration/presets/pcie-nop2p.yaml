format: gpu-emulator-calibration
version: 1
notes: ['The sweeps'' rings run at 0.44 of a pinned copy on 2 GPUs, and 0.44 on more.']
topology: {form: pcie, pcie_generation: 4, p2p: false}
curves:
- op: allreduce
  gpus: 2
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.16e-05, 1.36e-05, 2.17e-05, 5.02e-05, 7.35e-05, 0.000122, 0.000224, 0.000403, 0.000761, 0.00148, 0.00295,
    0.00587, 0.0117, 0.0469, 0.375]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 4
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.89e-05, 2.15e-05, 3.49e-05, 7.63e-05, 0.000106, 0.000182, 0.000321, 0.000588, 0.00112, 0.00222, 0.00442,
    0.00881, 0.0176, 0.0703, 0.563]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 8
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [3.33e-05, 3.63e-05, 5.29e-05, 0.000102, 0.000145, 0.000239, 0.00041, 0.000692, 0.00132, 0.0026, 0.00517,
    0.0103, 0.0206, 0.0821, 0.657]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
