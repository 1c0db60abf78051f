# Written by `make fit`. A remark marks each constant that deserves less trust.
walk_seconds: 2.05e-05
clone_seconds: 7.63e-06
attach_seconds: 4.39e-06  # rests on resnet alone
hopper_replan_seconds: 0.00271  # rests on resnet alone
replan_seconds: 0.0017  # rests on l4-x4 alone
half_replan_factor: 1.3  # rests on resnet alone
handoff_factor: 2.5
old_handoff_factor: 1.96
old_replicate_factor: 1.44
backward_contention: 0.248
group_launches: 1.58
reduce_tensor_launches: 0.348
bucket_copy_launches: 0.322
shard_unit_launches: 103.0
shard_tensor_launches: 1.43
jitter: 0.0122
nvlink_efficiency: 0.655
pcie_efficiency: 0.858
crowded_host_efficiency: 0.853
network_efficiency: 0.991
nvlink_slowdown: 0.287
pcie_slowdown: 0.2
host_memory_slowdown: 0.361
network_slowdown: 0.0502  # rests on ibm-a100 alone
consumer_jitter: 0.0305
# adapter_unit_launches is frozen at its prior  # the data say less than the prior
node_jitter: 0.0143
accumulation_share: 1.0  # ended on a bound
