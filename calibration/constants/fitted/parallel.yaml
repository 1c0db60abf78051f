# Written by `make fit`. A remark marks each constant that deserves less trust.
walk_seconds: 2.05e-05
clone_seconds: 7.63e-06
attach_seconds: 4.39e-06  # rests on resnet alone
hopper_replan_seconds: 0.00271  # rests on resnet alone
replan_seconds: 0.00133
half_replan_factor: 1.3  # rests on resnet alone
handoff_factor: 2.5
old_handoff_factor: 1.92
old_replicate_factor: 1.5
backward_contention: 0.237
group_launches: 1.6
reduce_tensor_launches: 0.358
bucket_copy_launches: 0.31
shard_unit_launches: 103.0
shard_tensor_launches: 1.43
jitter: 0.0128
nvlink_efficiency: 0.739
pcie_efficiency: 0.857
crowded_host_efficiency: 0.85
network_efficiency: 0.985
nvlink_slowdown: 0.345
pcie_slowdown: 0.204
host_memory_slowdown: 0.353
network_slowdown: 0.0431  # rests on ibm-a100 alone
consumer_jitter: 0.0297
# adapter_unit_launches is frozen at its prior  # the data say less than the prior
node_jitter: 0.0141
accumulation_share: 1.0  # ended on a bound
