# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.78e-06
gap_seconds: 8.49e-07
clocks_above: 1.11
clocks_capped: 0.805
streaming_efficiency: 0.929
ecc_streaming_efficiency: 0.771
early_streaming_efficiency: 0.75  # rests on p100 alone
cache_saving: 0.456
cache_reach: 0.518
cached_latency_saving: 0.129
streaming_overlap: 2.98
vector_cycles: 0.102
function_cycles: 0.226
converting_cycles: 0.426
converting_byte_cycles: 0.0513
strided_cycles: 0.651
strided_byte_cycles: 0.0157
strided_seconds: 2.98e-07
strided_converting_cycles: 0.728
strided_converting_byte_cycles: 0.0512
transposing_cycles: 0.65
transposing_byte_cycles: 0.102
concatenation_cycles: 0.0543  # the data say less than the prior
strided_concatenation_cycles: 1.19
dropout_cycles: 0.428
fused_passes: 1.17  # rests on llama alone
gather_cycles: 0.254
embedding_backward_cycles: 3.24
# embedding_backward_seconds is frozen at its prior
index_put_cycles: 0.645
index_put_seconds: 1.35e-05
sort_cycles: 9.11  # rests on qwen alone
sort_seconds: 4.71e-05
row_sum_cycles: 0.373
row_sum_row_cycles: 36.2
row_sum_seconds: 2.98e-06
column_sum_cycles: 0.0755
column_sum_passes: 1.28
column_sum_seconds: 8.86e-06
softmax_cycles: 0.633
softmax_row_cycles: 15.9  # the data say less than the prior
softmax_backward_cycles: 0.634
softmax_backward_row_cycles: 18.1  # the data say less than the prior
layer_norm_cycles: 0.464
layer_norm_row_cycles: 358.0
layer_norm_backward_cycles: 1.7
layer_norm_backward_row_cycles: 81.2
layer_norm_backward_passes: 2.2
layer_norm_backward_seconds: 1.05e-05
group_norm_cycles: 0.9  # rests on sd alone
group_norm_passes: 2.12  # rests on sd alone
nhwc_batch_norm_cycles: 0.495
nhwc_batch_norm_passes: 1.6
nhwc_batch_norm_seconds: 4.24e-06
nhwc_batch_norm_backward_cycles: 0.823
nhwc_batch_norm_backward_passes: 1.59
nhwc_batch_norm_backward_seconds: 2.63e-06
pool_cycles: 0.902
pool_backward_cycles: 2.75
adaptive_pool_cycles: 18.1  # rests on alexnet alone
upsample_cycles: 0.829
interpolation_backward_cycles: 2.8  # rests on resnet alone
foreach_cycles: 0.119
foreach_byte_cycles: 0.0418
foreach_passes: 1.09
fused_optimizer_cycles: 1.26
fused_optimizer_passes: 1.15
8bit_optimizer_cycles: 7.39  # rests on llama alone
dequantize_cycles: 0.232  # rests on llama alone
column_sum_walk_cycles: 2.58
index_put_turn_cycles: 0.00491  # rests on gptoss alone
ragged_channels_factor: 1.21  # rests on efficientnet alone
atomic_cycles: 0.133  # rests on resnet alone
batch_norm_chain_cycles: 1.32
batch_norm_cycles: 0.901
batch_norm_single_read_factor: 0.978
batch_norm_backward_chain_cycles: 2.84
# batch_norm_backward_cycles is frozen at its prior
batch_norm_backward_single_read_factor: 1.34
batch_norm_overlap: 2.12
fp32_efficiency: 0.908
wide_fp32_efficiency: 0.752
graphics_fp32_efficiency: 0.621
halved_tensor_efficiency: 0.981
volta_tensor_efficiency: 0.744
ampere_tensor_efficiency: 0.926  # rests on a100 alone
ada_tensor_efficiency: 0.563  # rests on l40s alone
hopper_tensor_efficiency: 0.917
blackwell_tensor_efficiency: 0.791
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.798
cdna3_tensor_efficiency: 0.586
power_slowdown: 0.214
pcie_card_share: 0.905
fp8_share: 0.751
tf32_share: 0.763
hopper_mma_share: 0.475
blackwell_mma_share: 0.217  # rests on b200 alone
simt_tile_side: 30.1
simt_pipeline_depth: 40.6
simt_idle_elements: 2070.0
tensor_tile_side: 61.4  # rests on a100 alone
tensor_pipeline_depth: 149.0
tensor_idle_elements: 6510.0  # rests on a100 alone
persistent_tile_side: 60.1
persistent_pipeline_depth: 198.0
persistent_idle_elements: 6130.0
matmul_split_depth: 6090.0
matmul_bandwidth_share: 0.883
matmul_overlap: 3.31
matmul_seconds: 8.91e-07
unaligned_share: 0.311
alignment_power: 0.395  # rests on qwen alone
tf32_unaligned_factor: 1.93  # rests on sweeps alone
grouped_tile_side: 79.5
grouped_pipeline_depth: 198.0
grouped_matmul_seconds: 1.23e-05  # rests on sweeps alone
grouped_matmul_share: 0.82
grouped_bandwidth_share: 0.918
recurrent_share: 0.191  # rests on lstm alone
recurrent_step_seconds: 3.84e-07  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 224.0
cudnn_backward_attention_share: 0.657
cudnn_backward_edge_keys: 154.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 175.0
flash_backward_attention_share: 0.848
flash_backward_edge_keys: 119.0
efficient_attention_share: 0.387  # rests on sweeps alone
efficient_edge_keys: 73.4  # rests on sweeps alone
efficient_backward_attention_share: 0.278  # rests on sweeps alone
efficient_backward_edge_keys: 87.9  # rests on sweeps alone
efficient_fp32_attention_share: 0.188
efficient_fp32_edge_keys: 101.0
efficient_fp32_backward_attention_share: 0.205
efficient_fp32_backward_edge_keys: 45.6
softmax_score_cycles: 0.0635
attention_seconds: 2.67e-06
dropout_score_cycles: 0.13
wide_head_power: 0.814
attention_backward_seconds: 2.5e-06
dropout_score_backward_cycles: 0.0194
wide_head_backward_power: 0.651  # rests on gemma alone
cudnn_mask_factor: 1.59
attention_idle_elements: 9780.0
attention_backward_passes: 1.95
simt_conv_share: 0.633
simt_conv_share_data: 0.787
simt_conv_share_weight: 0.979
simt_conv_tile: 13.7
simt_conv_tile_data: 7.61  # rests on sweeps alone
simt_conv_tile_weight: 70.0
simt_conv_step: 4.53
simt_conv_step_data: 4.32  # the data say less than the prior
simt_conv_step_weight: 0.864
simt_stride_power: 0.0438  # rests on alexnet alone
simt_stride_data_power: 1.27
simt_conv_idle_elements: 3320.0
tensor_conv_share: 1.0  # ended on a bound
tensor_conv_share_data: 0.71
tensor_conv_share_weight: 1.0  # ended on a bound
tensor_conv_tile: 83.8
tensor_conv_tile_data: 70.0
tensor_conv_tile_weight: 45.4
tensor_conv_step: 38.5
tensor_conv_step_data: 74.0
tensor_conv_step_weight: 38.9
tensor_stride_power: 0.282
tensor_stride_data_power: 0.54
tensor_conv_idle_elements: 6350.0
conv_depth_padding_power: 0.517
conv_side_padding_power: 0.256
conv_split_depth: 62600.0
conv_weight_split_depth: 8860.0
conv_bandwidth_share: 0.923
conv_overlap: 2.28
conv_seconds: 1.94e-06  # rests on sweeps alone
conv_seconds_data: 1.91e-06
conv_seconds_weight: 2.56e-06
group_seconds: 3.04e-05  # rests on regnet alone
winograd_saving: 0.103
transpose_cycles: 0.348
unaligned_transpose_cycles: 0.431
filter_transpose_cycles: 0.934
image_padding_cycles: 0.283
native_depthwise_cycles: 1.4
native_depthwise_tap_cycles: 0.13
native_depthwise_strided_data_factor: 1.42
native_depthwise_weight_factor: 2.56
native_depthwise_seconds: 9.23e-07  # rests on sweeps alone
nchw_depthwise_cycles: 0.286
nchw_depthwise_tap_cycles: 0.0714
nchw_depthwise_weight_factor: 1.32
nchw_depthwise_seconds: 4.43e-06  # rests on sweeps alone
nhwc_depthwise_cycles: 0.0692
nhwc_depthwise_tap_cycles: 0.0393
nhwc_depthwise_strided_data_factor: 2.0  # rests on efficientnet alone
nhwc_depthwise_weight_factor: 1.1  # rests on convnext alone
nhwc_depthwise_seconds: 5.23e-06
wide_filter_factor: 1.87  # rests on convnext alone
wide_filter_fp32_factor: 16.3  # rests on convnext alone
