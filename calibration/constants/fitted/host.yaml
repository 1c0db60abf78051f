# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 1.57
view_launches: 0.193
cast_launches: 1.66
kernel_launches: 1.06
convolution_launches: 4.95
normalization_launches: 3.0
matmul_launches: 2.69
attention_launches: 8.32
recurrent_launches: 32.6  # the data say less than the prior
python_operator_launches: 23.3  # rests on llama alone
region_launches: 20.7  # the data say less than the prior
generated_launches: 1.34  # rests on llama alone
module_call_launches: 0.319
autocast_launches: 0.324
graph_node_launches: 0.472
autograd_node_launches: 0.543
accumulate_launches: 0.591
forward_start_launches: 71.6
backward_start_launches: 123.0
optimizer_step_launches: 33.3
sgd_launches: 1.23
adam_launches: 2.39
fused_adam_launches: 1.57
clip_launches: 1.57
scaler_step_launches: 18.1
scaler_launches: 0.545
search_launches: 3140.0  # rests on resnet alone
yearly_slowdown: 0.0428
old_torch_factor: 0.895
old_convolution_launches: 5.14
looped_optimizer_launches: 1.96
megatron_host_factor: 1.29
megatron_backward_share: 0.512
core_host_factor: 1.29
trainer_tensor_launches: 2.42  # rests on hf-dgx-a100 alone
