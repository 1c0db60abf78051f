# Written by `make fit`. A remark marks each constant that deserves less trust.
ampere_sustained_share: 0.984
hopper_sustained_share: 0.948
blackwell_sustained_share: 0.75  # ended on a bound; rests on simumax-b200 alone
attention_share: 0.948
first_flash_share: 0.568  # rests on mosaic-a100-80gb alone
early_rocm_share: 0.546  # rests on lumi-mi250x alone
fp8_share: 0.901
streaming_share: 0.987
row_kernel_share: 0.666
foreach_share: 0.786
eager_host_factor: 1.17  # rests on hf-dgx-a100 alone
megatron_host_factor: 4.66
megatron_backward_share: 0.478
core_host_factor: 1.79
adapter_unit_launches: 95.8  # the data say less than the prior
trainer_tensor_launches: 5.31
node_jitter: 0.0174
nvlink_efficiency: 0.918
pcie_efficiency: 1.26
network_efficiency: 0.948  # rests on dlperf-v100 alone
nvlink_slowdown: 0.16
network_slowdown: 0.0727
