# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.8e-06
gap_seconds: 9.8e-07
clocks_above: 1.11
clocks_capped: 0.804
streaming_efficiency: 0.929
ecc_streaming_efficiency: 0.771
early_streaming_efficiency: 0.75  # rests on p100 alone
cache_saving: 0.464
cache_reach: 0.513
cached_latency_saving: 0.129
streaming_overlap: 3.06
vector_cycles: 0.104
function_cycles: 0.23
converting_cycles: 0.425
converting_byte_cycles: 0.0521
strided_cycles: 0.649
strided_byte_cycles: 0.0166
strided_seconds: 2.81e-07
strided_converting_cycles: 0.727
strided_converting_byte_cycles: 0.0518
transposing_cycles: 0.647
transposing_byte_cycles: 0.103
concatenation_cycles: 0.0585  # the data say less than the prior
strided_concatenation_cycles: 1.19
dropout_cycles: 0.43
fused_passes: 1.17  # rests on llama alone
gather_cycles: 0.257
embedding_backward_cycles: 3.1
embedding_backward_seconds: 0.000107
index_put_cycles: 0.646
index_put_seconds: 1.33e-05
sort_cycles: 9.13  # rests on qwen alone
sort_seconds: 4.69e-05
row_sum_cycles: 0.374
row_sum_row_cycles: 36.1
row_sum_seconds: 2.98e-06
column_sum_cycles: 0.0509  # the data say less than the prior
column_sum_passes: 1.28
column_sum_seconds: 8.87e-06
softmax_cycles: 0.648
softmax_row_cycles: 15.9  # the data say less than the prior
softmax_backward_cycles: 0.643
softmax_backward_row_cycles: 18.0  # the data say less than the prior
layer_norm_cycles: 0.469
layer_norm_row_cycles: 358.0
layer_norm_backward_cycles: 1.71
layer_norm_backward_row_cycles: 81.5
layer_norm_backward_passes: 2.21
layer_norm_backward_seconds: 1.05e-05
group_norm_cycles: 0.911  # rests on sd alone
group_norm_passes: 2.12  # rests on sd alone
nhwc_batch_norm_cycles: 0.553
nhwc_batch_norm_passes: 1.74
nhwc_batch_norm_seconds: 4.1e-06
nhwc_batch_norm_backward_cycles: 0.91
nhwc_batch_norm_backward_passes: 1.73
nhwc_batch_norm_backward_seconds: 2.19e-06
pool_cycles: 0.904
pool_backward_cycles: 2.76
adaptive_pool_cycles: 18.1  # rests on alexnet alone
upsample_cycles: 0.831
interpolation_backward_cycles: 2.8  # rests on resnet alone
foreach_cycles: 0.119
foreach_byte_cycles: 0.0423
foreach_passes: 1.09
fused_optimizer_cycles: 1.27
fused_optimizer_passes: 1.15
8bit_optimizer_cycles: 7.39  # rests on llama alone
dequantize_cycles: 0.234  # rests on llama alone
column_sum_walk_cycles: 2.58
index_put_turn_cycles: 0.0049  # rests on gptoss alone
atomic_cycles: 0.133  # rests on resnet alone
batch_norm_chain_cycles: 1.32
batch_norm_cycles: 0.923
batch_norm_single_read_factor: 0.641
batch_norm_backward_chain_cycles: 2.85
batch_norm_backward_cycles: 1.02
batch_norm_backward_single_read_factor: 1.33
batch_norm_overlap: 2.15
fp32_efficiency: 0.908
wide_fp32_efficiency: 0.752
graphics_fp32_efficiency: 0.621
halved_tensor_efficiency: 0.982
volta_tensor_efficiency: 0.747
ampere_tensor_efficiency: 0.936  # rests on a100 alone
ada_tensor_efficiency: 0.565  # rests on l40s alone
hopper_tensor_efficiency: 0.92
blackwell_tensor_efficiency: 0.796
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.803
cdna3_tensor_efficiency: 0.588
power_slowdown: 0.226
pcie_card_share: 0.903
fp8_share: 0.751
tf32_share: 0.769
hopper_mma_share: 0.461
blackwell_mma_share: 0.216  # rests on b200 alone
simt_tile_side: 30.5
simt_pipeline_depth: 40.6
simt_idle_elements: 1960.0
tensor_tile_side: 62.4  # rests on a100 alone
tensor_pipeline_depth: 154.0
tensor_idle_elements: 6410.0  # rests on a100 alone
persistent_tile_side: 61.8
persistent_pipeline_depth: 201.0
persistent_idle_elements: 6040.0
matmul_split_depth: 6480.0
matmul_bandwidth_share: 0.882
matmul_overlap: 3.36
matmul_seconds: 7.86e-07
unaligned_share: 0.319
alignment_power: 0.395  # rests on qwen alone
tf32_unaligned_factor: 1.92  # rests on sweeps alone
grouped_tile_side: 83.8
grouped_pipeline_depth: 195.0
grouped_matmul_seconds: 1.41e-05  # rests on sweeps alone
grouped_matmul_share: 0.812
grouped_bandwidth_share: 0.911
recurrent_share: 0.191  # rests on lstm alone
recurrent_step_seconds: 4.07e-07  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 233.0
cudnn_backward_attention_share: 0.653
cudnn_backward_edge_keys: 146.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 175.0
flash_backward_attention_share: 0.849
flash_backward_edge_keys: 125.0
efficient_attention_share: 0.388  # rests on sweeps alone
efficient_edge_keys: 80.7  # rests on sweeps alone
efficient_backward_attention_share: 0.281  # rests on sweeps alone
efficient_backward_edge_keys: 94.5  # rests on sweeps alone
efficient_fp32_attention_share: 0.189
efficient_fp32_edge_keys: 93.3
efficient_fp32_backward_attention_share: 0.208
efficient_fp32_backward_edge_keys: 42.6
softmax_score_cycles: 0.0633
attention_seconds: 2.53e-06
dropout_score_cycles: 0.126
wide_head_power: 0.805
attention_backward_seconds: 2.26e-06
dropout_score_backward_cycles: 0.0194
wide_head_backward_power: 0.641  # rests on gemma alone
cudnn_mask_factor: 1.59
attention_idle_elements: 12300.0
attention_backward_passes: 1.99
simt_conv_share: 0.593
simt_conv_share_data: 0.774
simt_conv_share_weight: 0.926
simt_conv_tile: 17.5
simt_conv_tile_data: 63.8
simt_conv_tile_weight: 61.4
# simt_conv_step is frozen at its prior
simt_conv_step_data: 4.52  # the data say less than the prior
simt_conv_step_weight: 0.995
simt_stride_power: 0.0469  # rests on alexnet alone
simt_stride_data_power: 1.03
simt_conv_idle_elements: 3450.0
tensor_conv_share: 1.0  # ended on a bound
tensor_conv_share_data: 0.725
tensor_conv_share_weight: 1.0  # ended on a bound
tensor_conv_tile: 81.8
tensor_conv_tile_data: 79.3
tensor_conv_tile_weight: 40.4
tensor_conv_step: 41.2
tensor_conv_step_data: 69.2
tensor_conv_step_weight: 42.1
tensor_stride_power: 0.258
tensor_stride_data_power: 0.878
tensor_conv_idle_elements: 7650.0
tensor_grouped_conv_share: 0.408  # rests on regnet alone
conv_split_depth: 88400.0
conv_weight_split_depth: 7950.0
conv_bandwidth_share: 0.906
conv_overlap: 2.33
conv_seconds: 2.35e-06  # rests on sweeps alone
conv_seconds_data: 2.0e-06
conv_seconds_weight: 3.13e-06
group_seconds: 2.23e-05  # rests on regnet alone
winograd_saving: 0.158
transpose_cycles: 0.329
unaligned_transpose_cycles: 0.425
filter_transpose_cycles: 0.913
image_padding_cycles: 0.298
native_depthwise_cycles: 1.38
native_depthwise_tap_cycles: 0.134
native_depthwise_strided_data_factor: 1.42
native_depthwise_weight_factor: 2.54
native_depthwise_seconds: 1.07e-06  # rests on sweeps alone
nchw_depthwise_cycles: 0.284
nchw_depthwise_tap_cycles: 0.0707
nchw_depthwise_weight_factor: 1.34
nchw_depthwise_seconds: 5.65e-06
nhwc_depthwise_cycles: 0.0737
nhwc_depthwise_tap_cycles: 0.0393
nhwc_depthwise_strided_data_factor: 1.99  # rests on efficientnet alone
nhwc_depthwise_weight_factor: 1.11  # rests on convnext alone
nhwc_depthwise_seconds: 5.73e-06
wide_filter_factor: 1.85  # rests on convnext alone
wide_filter_fp32_factor: 16.2  # rests on convnext alone
