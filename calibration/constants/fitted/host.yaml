# Written by `make fit`. A remark marks each constant that deserves less trust.
operator_launches: 2.17
view_launches: 0.0843
cast_launches: 1.6
kernel_launches: 1.17  # rests on lstm alone
convolution_launches: 4.64
normalization_launches: 2.14
matmul_launches: 3.04
attention_launches: 2.64
recurrent_launches: 49.2  # rests on lstm alone
bitsandbytes_launches: 14.1  # rests on llama alone
region_launches: 10.8  # the data say less than the prior
module_call_launches: 0.571
autocast_launches: 0.408
graph_node_launches: 0.758
autograd_node_launches: 0.491
accumulate_launches: 0.954
backward_start_launches: 165.0
optimizer_step_launches: 64.8
sgd_launches: 1.14
adam_launches: 1.41  # rests on vit alone
fused_adam_launches: 1.51
clip_launches: 1.51
scaler_step_launches: 17.1
scaler_launches: 0.37
search_launches: 3180.0  # rests on resnet alone
yearly_slowdown: 0.0518
megatron_host_factor: 4.26
megatron_backward_share: 0.591
core_host_factor: 1.77
trainer_tensor_launches: 2.13  # the data say less than the prior
