# Written by `make fit`. A remark marks each constant that deserves less trust.
yearly_slowdown: 0.0518
# module_call_launches is frozen at its prior  # the data say less than the prior
convolution_launches: 13.7
normalization_launches: 2.03
backward_factor: 1.18
optimizer_launches: 1.04
megatron_host_factor: 4.26
megatron_backward_share: 0.591
core_host_factor: 1.77
trainer_tensor_launches: 2.13  # the data say less than the prior
