# Written by `make fit`. A remark marks each constant that deserves less trust.
ampere_sustained_share: 0.986
hopper_sustained_share: 0.947
blackwell_sustained_share: 0.75  # ended on a bound; rests on simumax-b200 alone
attention_share: 0.946
first_flash_share: 0.568  # rests on mosaic-a100-80gb alone
early_rocm_share: 0.546  # rests on lumi-mi250x alone
fp8_share: 0.903
streaming_share: 0.985
row_kernel_share: 0.666
foreach_share: 0.785
eager_host_factor: 1.18  # rests on hf-dgx-a100 alone
megatron_host_factor: 4.54
megatron_backward_share: 0.507
core_host_factor: 1.82
adapter_unit_launches: 96.0  # the data say less than the prior
trainer_tensor_launches: 5.22
node_jitter: 0.0173
nvlink_efficiency: 0.92
pcie_efficiency: 1.26
network_efficiency: 0.947  # rests on dlperf-v100 alone
nvlink_slowdown: 0.159
network_slowdown: 0.0871
