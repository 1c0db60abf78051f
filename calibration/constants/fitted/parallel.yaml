# Written by `make fit`. A remark marks each constant that deserves less trust.
walk_seconds: 2.06e-05
clone_seconds: 7.65e-06
attach_seconds: 4.43e-06  # rests on resnet alone
hopper_replan_seconds: 0.00273  # rests on resnet alone
replan_seconds: 0.00137
half_replan_factor: 1.3  # rests on resnet alone
handoff_factor: 2.58
old_handoff_factor: 2.13
old_replicate_factor: 1.39
backward_contention: 0.193
group_launches: 0.976
reduce_tensor_launches: 0.376
bucket_copy_launches: 0.265
shard_unit_launches: 33.1  # rests on l40s-pair alone
shard_tensor_launches: 2.22  # rests on l40s-pair alone
jitter: 0.0125
nvlink_efficiency: 0.719
pcie_efficiency: 0.876
crowded_host_efficiency: 0.844
network_efficiency: 0.984
nvlink_slowdown: 0.325
pcie_slowdown: 0.206
host_memory_slowdown: 0.368
network_slowdown: 0.0281
consumer_jitter: 0.0321
# adapter_unit_launches is frozen at its prior  # the data say less than the prior
node_jitter: 0.0147
accumulation_share: 1.0  # ended on a bound
