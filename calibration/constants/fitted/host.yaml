# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 1.86
view_launches: 0.191
cast_launches: 1.47
kernel_launches: 1.11
convolution_launches: 4.46
normalization_launches: 2.82
matmul_launches: 2.26
attention_launches: 7.29
recurrent_launches: 28.7  # the data say less than the prior
python_operator_launches: 19.6  # rests on llama alone
region_launches: 17.1  # the data say less than the prior
generated_launches: 0.809
module_call_launches: 0.383
autocast_launches: 0.315
dtensor_launches: 87.2  # rests on titan alone
graph_node_launches: 0.62
autograd_node_launches: 0.65
accumulate_launches: 0.649
forward_start_launches: 57.6
backward_start_launches: 119.0
optimizer_step_launches: 35.8
sgd_launches: 1.04
adam_launches: 2.44
fused_adam_launches: 1.23
clip_launches: 1.23
scaler_step_launches: 14.2
scaler_launches: 0.759
search_launches: 3280.0  # rests on resnet alone
yearly_slowdown: 0.0551
old_torch_factor: 0.946
old_convolution_launches: 5.19
looped_optimizer_launches: 1.23
python_function_launches: 4.45  # the data say less than the prior
megatron_host_factor: 1.42
megatron_backward_share: 0.573
core_host_factor: 1.32
