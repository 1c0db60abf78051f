# Written by `make fit`. A remark marks each constant that deserves less trust.
walk_seconds: 1.92e-05
clone_seconds: 7.01e-06
attach_seconds: 4.06e-06  # rests on resnet alone
hopper_replan_seconds: 0.00258  # rests on resnet alone
replan_seconds: 0.00173  # rests on l4-x4 alone
half_replan_factor: 1.3  # rests on resnet alone
handoff_factor: 2.41
old_handoff_factor: 1.41
old_replicate_factor: 1.44
backward_contention: 0.451
group_launches: 1.56
reduce_tensor_launches: 0.246
bucket_copy_launches: 0.2  # ended on a bound
shard_unit_launches: 31.6  # rests on l40s-pair alone
shard_tensor_launches: 2.15  # rests on l40s-pair alone
jitter: 0.00994
nvlink_efficiency: 1.0  # ended on a bound
pcie_efficiency: 0.869
crowded_host_efficiency: 0.843
network_efficiency: 1.0  # ended on a bound
nvlink_slowdown: 0.514
pcie_slowdown: 0.194
host_memory_slowdown: 0.361
network_slowdown: 0.0341  # rests on ibm-a100 alone
consumer_jitter: 0.0332
# adapter_unit_launches is frozen at its prior  # the data say less than the prior
node_jitter: 0.016
