# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 1.93
view_launches: 0.16
cast_launches: 1.49
kernel_launches: 0.928  # rests on lstm alone
convolution_launches: 4.14
normalization_launches: 2.98
matmul_launches: 2.62
attention_launches: 8.11
recurrent_launches: 42.0  # rests on lstm alone
python_operator_launches: 24.0  # ended on a bound; rests on llama alone
region_launches: 21.5  # the data say less than the prior
generated_launches: 1.18  # rests on llama alone
module_call_launches: 0.311
autocast_launches: 0.345
graph_node_launches: 0.549
autograd_node_launches: 0.554
accumulate_launches: 0.488
forward_start_launches: 70.0
backward_start_launches: 228.0
optimizer_step_launches: 60.9
sgd_launches: 1.09
adam_launches: 1.61  # rests on vit alone
fused_adam_launches: 1.59
clip_launches: 1.59
scaler_step_launches: 14.8
scaler_launches: 0.439
search_launches: 3030.0  # rests on resnet alone
yearly_slowdown: 0.0518
trainer_tensor_launches: 2.13  # the data say less than the prior
