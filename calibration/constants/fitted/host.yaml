# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 2.19
view_launches: 0.122
cast_launches: 1.77
kernel_launches: 1.09  # rests on lstm alone
convolution_launches: 4.33
normalization_launches: 2.3
# matmul_launches is frozen at its prior
attention_launches: 2.69
recurrent_launches: 58.4  # rests on lstm alone
python_operator_launches: 23.0  # rests on llama alone
region_launches: 21.6  # the data say less than the prior
generated_launches: 1.67  # rests on llama alone
module_call_launches: 0.475
autocast_launches: 0.357
graph_node_launches: 0.8  # ended on a bound
autograd_node_launches: 0.588
accumulate_launches: 0.778
backward_start_launches: 178.0
optimizer_step_launches: 63.0
sgd_launches: 1.11
adam_launches: 1.49  # rests on vit alone
fused_adam_launches: 1.57
clip_launches: 1.57
scaler_step_launches: 16.0
scaler_launches: 0.392
search_launches: 3110.0  # rests on resnet alone
yearly_slowdown: 0.0518
trainer_tensor_launches: 2.13  # the data say less than the prior
