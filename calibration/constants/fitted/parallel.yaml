# Written by `make fit`. A remark marks each constant that deserves less trust.
walk_seconds: 1.58e-05
clone_seconds: 1.94e-05
attach_seconds: 6.51e-06
replan_seconds: 0.00162  # rests on l4-x4 alone
gil_handoff_seconds: 9.5e-06
backward_contention: 0.148
group_launches: 1.81
reduce_tensor_launches: 0.443
bucket_copy_launches: 0.409
shard_unit_launches: 46.2  # rests on l40s-pair alone
shard_tensor_launches: 2.72  # rests on l40s-pair alone
jitter: 0.00947
nvlink_efficiency: 0.816
pcie_efficiency: 0.858
network_efficiency: 0.997  # ended on a bound; rests on skypilot-gcp-a100 alone
nvlink_slowdown: 0.407
pcie_slowdown: 0.132
host_memory_slowdown: 0.357
network_slowdown: 0.28
consumer_jitter: 0.0241
