# Written by `make fit`. A remark marks each constant that deserves less trust.
ampere_sustained_share: 1.02
hopper_sustained_share: 1.01
blackwell_sustained_share: 0.778  # rests on simumax-b200 alone
tile_start_seconds: 2.74e-06
last_wave_elements: 25900.0
attention_share: 0.928
first_flash_share: 0.564  # rests on mosaic-a100-80gb alone
early_rocm_share: 0.578  # rests on lumi-mi250x alone
fp8_share: 0.912
streaming_share: 1.09
row_kernel_share: 0.737
foreach_share: 0.849
# eager_host_factor is frozen at its prior  # the data say less than the prior
megatron_host_factor: 4.26
megatron_backward_share: 0.591
core_host_factor: 1.77
adapter_unit_launches: 91.7  # the data say less than the prior
trainer_tensor_launches: 2.13  # the data say less than the prior
node_jitter: 0.0148
nvlink_efficiency: 1.02
pcie_efficiency: 1.23
network_efficiency: 0.912  # rests on dlperf-v100 alone
nvlink_slowdown: 0.168
network_slowdown: 0.0784
