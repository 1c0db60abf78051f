# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 1.98
view_launches: 0.2
cast_launches: 1.53
kernel_launches: 1.17
convolution_launches: 4.7
normalization_launches: 2.94
matmul_launches: 2.39
attention_launches: 7.57
recurrent_launches: 28.8  # the data say less than the prior
python_operator_launches: 20.5  # rests on llama alone
region_launches: 18.4  # the data say less than the prior
generated_launches: 0.893
module_call_launches: 0.404
autocast_launches: 0.325
dtensor_launches: 91.9  # rests on titan alone
graph_node_launches: 0.654
autograd_node_launches: 0.679
accumulate_launches: 0.696
forward_start_launches: 60.6
backward_start_launches: 126.0
optimizer_step_launches: 37.8
sgd_launches: 1.09
adam_launches: 2.57
fused_adam_launches: 1.3
clip_launches: 1.3
scaler_step_launches: 14.7
scaler_launches: 0.801
search_launches: 3450.0  # rests on resnet alone
yearly_slowdown: 0.0504
old_torch_factor: 0.978
old_convolution_launches: 4.57
looped_optimizer_launches: 1.34
python_function_launches: 3.78  # the data say less than the prior
megatron_host_factor: 1.26
megatron_backward_share: 0.553
core_host_factor: 1.39
