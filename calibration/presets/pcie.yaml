format: gpu-emulator-calibration
version: 1
notes: ['The sweeps'' rings run at 0.69 of a pinned copy on 2 GPUs, and 0.49 on more. These curves have 0.70 of
    that rate: see links.yaml.']
topology: {form: pcie, pcie_generation: 4, p2p: true}
curves:
- op: allreduce
  gpus: 2
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.16e-05, 1.35e-05, 2.07e-05, 4.77e-05, 6.92e-05, 0.000112, 0.000206, 0.000367, 0.000689, 0.00134, 0.00266,
    0.00529, 0.0106, 0.0423, 0.338]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 4
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [1.89e-05, 2.28e-05, 3.96e-05, 8.23e-05, 0.000125, 0.000222, 0.000393, 0.000734, 0.00142, 0.00282, 0.00562,
    0.0112, 0.0224, 0.0895, 0.716]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
- op: allreduce
  gpus: 8
  bytes: [1024, 16384, 65536, 262144, 524288, 1048576, 2097152, 4194304, 8388608, 16777216, 33554432, 67108864,
    134217728, 536870912, 4294967296]
  seconds: [3.34e-05, 3.77e-05, 5.98e-05, 0.000117, 0.000169, 0.000292, 0.000464, 0.000861, 0.00167, 0.0033, 0.00656,
    0.0131, 0.0261, 0.104, 0.836]
  source: Anthony-Hoo/Anthony-Hoo.github.io@74cc3588, marconetto/azadventures@28b645a5, Panlichen/nccl-tests@2c51b1be,
    charlie0129/blog@0eeda931, yiguCM/pptest_driver@bcbb8cbd, ai-dynamo/aiconfigurator@095f58a5
