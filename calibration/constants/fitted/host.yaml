# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 1.76
view_launches: 0.189
cast_launches: 1.52
kernel_launches: 1.07  # rests on lstm alone
convolution_launches: 4.92
normalization_launches: 2.77
matmul_launches: 3.08
attention_launches: 7.78
recurrent_launches: 34.0  # rests on lstm alone
python_operator_launches: 19.6  # rests on llama alone
region_launches: 20.6  # the data say less than the prior
generated_launches: 1.18  # rests on llama alone
module_call_launches: 0.329
autocast_launches: 0.336
graph_node_launches: 0.483
autograd_node_launches: 0.627
accumulate_launches: 0.554
forward_start_launches: 66.2
backward_start_launches: 116.0
optimizer_step_launches: 32.3
sgd_launches: 1.25
adam_launches: 2.42
fused_adam_launches: 1.56
clip_launches: 1.56
scaler_step_launches: 18.0
scaler_launches: 0.54
search_launches: 3150.0  # rests on resnet alone
yearly_slowdown: 0.0518
trainer_tensor_launches: 2.13  # the data say less than the prior
