# Written by `make fit`. A remark marks each constant that deserves less trust.
walk_seconds: 2.05e-05
clone_seconds: 7.64e-06
attach_seconds: 4.39e-06  # rests on resnet alone
hopper_replan_seconds: 0.00271  # rests on resnet alone
replan_seconds: 0.00134
half_replan_factor: 1.3  # rests on resnet alone
handoff_factor: 2.5
old_handoff_factor: 2.24
old_replicate_factor: 1.47
backward_contention: 0.2
# group_launches is frozen at its prior  # the data say less than the prior
reduce_tensor_launches: 0.41
bucket_copy_launches: 0.337
shard_unit_launches: 103.0
shard_tensor_launches: 1.43
jitter: 0.0128
nvlink_efficiency: 0.652
pcie_efficiency: 0.855
crowded_host_efficiency: 0.845
network_efficiency: 0.994
nvlink_slowdown: 0.296
pcie_slowdown: 0.2
host_memory_slowdown: 0.351
network_slowdown: 0.0527  # the data say less than the prior
consumer_jitter: 0.031
# adapter_unit_launches is frozen at its prior  # the data say less than the prior
node_jitter: 0.0137
accumulation_share: 1.0  # ended on a bound
