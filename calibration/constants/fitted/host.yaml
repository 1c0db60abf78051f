# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 2.05
view_launches: 0.152
cast_launches: 1.68
kernel_launches: 1.19  # rests on lstm alone
convolution_launches: 5.02
normalization_launches: 2.57
matmul_launches: 2.43
attention_launches: 8.41
recurrent_launches: 41.7  # rests on lstm alone
python_operator_launches: 23.4  # rests on llama alone
region_launches: 21.6  # the data say less than the prior
generated_launches: 1.42  # rests on llama alone
module_call_launches: 0.418
autocast_launches: 0.382
graph_node_launches: 0.673
autograd_node_launches: 0.601
accumulate_launches: 0.472
backward_start_launches: 167.0
optimizer_step_launches: 63.8
sgd_launches: 1.11
adam_launches: 1.46  # rests on vit alone
fused_adam_launches: 1.56
clip_launches: 1.56
scaler_step_launches: 16.7
scaler_launches: 0.382
search_launches: 3110.0  # rests on resnet alone
yearly_slowdown: 0.0518
trainer_tensor_launches: 2.13  # the data say less than the prior
