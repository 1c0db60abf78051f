# Written by `make fit`. A remark marks each constant that deserves less trust.
ampere_sustained_share: 1.04
hopper_sustained_share: 1.03
blackwell_sustained_share: 0.784  # rests on simumax-b200 alone
tile_start_seconds: 2.8e-06
last_wave_elements: 28100.0
attention_share: 0.918
first_flash_share: 0.557  # rests on mosaic-a100-80gb alone
early_rocm_share: 0.583  # rests on lumi-mi250x alone
fp8_share: 0.918
streaming_share: 1.05
row_kernel_share: 0.751
foreach_share: 0.875
eager_host_factor: 1.24  # rests on hf-dgx-a100 alone
megatron_host_factor: 4.24
megatron_backward_share: 0.594
core_host_factor: 1.77
adapter_unit_launches: 95.9  # the data say less than the prior
trainer_tensor_launches: 2.41  # the data say less than the prior
node_jitter: 0.014
nvlink_efficiency: 1.03
pcie_efficiency: 1.26
network_efficiency: 0.895  # rests on dlperf-v100 alone
nvlink_slowdown: 0.182
network_slowdown: 0.101
