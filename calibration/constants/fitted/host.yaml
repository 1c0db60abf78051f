# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 1.67
view_launches: 0.183
cast_launches: 1.48
kernel_launches: 1.03
convolution_launches: 4.92
normalization_launches: 2.89
matmul_launches: 2.66
attention_launches: 8.06
recurrent_launches: 31.1  # the data say less than the prior
python_operator_launches: 23.5  # rests on llama alone
region_launches: 20.7  # the data say less than the prior
generated_launches: 1.35  # rests on llama alone
module_call_launches: 0.327
autocast_launches: 0.337
graph_node_launches: 0.46
autograd_node_launches: 0.589
accumulate_launches: 0.574
forward_start_launches: 72.3
backward_start_launches: 124.0
optimizer_step_launches: 32.7
sgd_launches: 1.24
adam_launches: 2.4
fused_adam_launches: 1.59
clip_launches: 1.59
scaler_step_launches: 18.0
scaler_launches: 0.54
search_launches: 3300.0  # rests on resnet alone
yearly_slowdown: 0.0504
old_torch_factor: 0.978
old_convolution_launches: 4.57
looped_optimizer_launches: 1.34
python_function_launches: 3.78  # the data say less than the prior
megatron_host_factor: 1.26
megatron_backward_share: 0.553
core_host_factor: 1.39
