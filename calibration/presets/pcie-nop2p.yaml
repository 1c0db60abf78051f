format: gpu-emulator-calibration
version: 1
notes: ['The sweeps'' rings run at 0.41 of a pinned copy on 2 GPUs, and 0.35 on more. These curves have 0.55 of
    that rate: see links.yaml.']
topology: {form: pcie, pcie_generation: 4, p2p: false}
curves:
- op: allreduce
  gpus: 2
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.17e-05, 1.61e-05, 3.09e-05, 7.21e-05, 0.000119, 0.000218, 0.000392, 0.000738, 0.00144, 0.00286, 0.00569,
    0.0114, 0.0227, 0.0908, 0.727]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 4
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.9e-05, 2.78e-05, 5.33e-05, 0.000114, 0.000202, 0.000353, 0.000654, 0.00126, 0.00249, 0.00496, 0.00989,
    0.0198, 0.0395, 0.158, 1.26]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 8
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [3.34e-05, 4.4e-05, 8.08e-05, 0.000156, 0.000263, 0.000433, 0.000767, 0.00148, 0.00292, 0.0058, 0.0116,
    0.0231, 0.0461, 0.184, 1.48]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
