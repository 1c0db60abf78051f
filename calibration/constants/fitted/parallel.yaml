# Written by `make fit`. A remark marks each constant that deserves less trust.
walk_seconds: 1.92e-05
clone_seconds: 7.01e-06
attach_seconds: 4.06e-06  # rests on resnet alone
hopper_replan_seconds: 0.00258  # rests on resnet alone
replan_seconds: 0.00163  # rests on l4-x4 alone
half_replan_factor: 1.3  # rests on resnet alone
handoff_factor: 2.41
backward_contention: 0.0904
group_launches: 1.9
reduce_tensor_launches: 0.432
bucket_copy_launches: 0.426
shard_unit_launches: 47.9  # rests on l40s-pair alone
shard_tensor_launches: 2.79  # rests on l40s-pair alone
jitter: 0.00946
nvlink_efficiency: 0.817
pcie_efficiency: 0.851
crowded_host_efficiency: 0.84
network_efficiency: 0.997  # ended on a bound; rests on skypilot-gcp-a100 alone
nvlink_slowdown: 0.409
pcie_slowdown: 0.218
host_memory_slowdown: 0.347
network_slowdown: 0.234
consumer_jitter: 0.0241
adapter_unit_launches: 91.7  # the data say less than the prior
node_jitter: 0.0148
