# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.69e-06
gap_seconds: 8.17e-07
clocks_above: 1.11
clocks_capped: 0.778
streaming_efficiency: 0.925
ecc_streaming_efficiency: 0.774
early_streaming_efficiency: 0.759  # rests on p100 alone
cache_saving: 0.458
cache_reach: 0.519
cached_latency_saving: 0.131
streaming_overlap: 2.73
vector_cycles: 0.0937
function_cycles: 0.207
converting_cycles: 0.424
converting_byte_cycles: 0.0495
strided_cycles: 0.651
strided_byte_cycles: 0.0131
strided_seconds: 3.86e-07
strided_converting_cycles: 0.733
strided_converting_byte_cycles: 0.0474
transposing_cycles: 1.65
transposing_byte_cycles: 0.0273
concatenation_cycles: 0.148  # the data say less than the prior
strided_concatenation_cycles: 1.13
dropout_cycles: 0.417
# scan_passes is frozen at its prior  # the data say less than the prior
fused_passes: 1.17  # rests on llama alone
gather_cycles: 0.226
embedding_backward_cycles: 3.14
embedding_backward_seconds: 0.000103
index_put_cycles: 0.626
index_put_seconds: 1.2e-05
sort_cycles: 11.9  # rests on qwen alone
sort_seconds: 2.46e-05
row_sum_cycles: 0.376
row_sum_row_cycles: 35.5
row_sum_seconds: 2.68e-06
column_sum_cycles: 0.124
column_sum_passes: 1.19
column_sum_seconds: 8.66e-06
softmax_cycles: 0.409
softmax_row_cycles: 32.5  # the data say less than the prior
softmax_backward_cycles: 0.472
softmax_backward_row_cycles: 35.0  # the data say less than the prior
layer_norm_cycles: 0.436
layer_norm_row_cycles: 366.0
layer_norm_backward_cycles: 1.98
layer_norm_backward_passes: 2.12
layer_norm_backward_seconds: 5.57e-06
group_norm_cycles: 1.54  # rests on sd alone
group_norm_passes: 1.76  # rests on sd alone
nhwc_batch_norm_cycles: 0.459
nhwc_batch_norm_passes: 1.55
nhwc_batch_norm_seconds: 4.43e-06
nhwc_batch_norm_backward_cycles: 0.73
nhwc_batch_norm_backward_passes: 1.54
nhwc_batch_norm_backward_seconds: 3.41e-06
pool_cycles: 0.884
pool_backward_cycles: 2.73
adaptive_pool_cycles: 18.4  # rests on alexnet alone
upsample_cycles: 0.927
interpolation_backward_cycles: 2.69  # rests on resnet alone
foreach_cycles: 0.12
foreach_byte_cycles: 0.0379
foreach_passes: 1.07
fused_optimizer_cycles: 1.19
fused_optimizer_passes: 1.13
8bit_optimizer_cycles: 7.42  # rests on llama alone
dequantize_cycles: 0.217  # rests on llama alone
column_sum_walk_cycles: 2.64
index_put_turn_cycles: 0.00885  # rests on gpt alone
# ragged_channels_factor is frozen at its prior  # rests on efficientnet alone
atomic_cycles: 0.136  # rests on resnet alone
batch_norm_chain_cycles: 1.3
batch_norm_cycles: 0.88
batch_norm_single_read_factor: 0.944
batch_norm_backward_chain_cycles: 2.81
batch_norm_backward_cycles: 0.949
batch_norm_backward_single_read_factor: 1.12
batch_norm_overlap: 2.12
fp32_efficiency: 0.907
wide_fp32_efficiency: 0.753
graphics_fp32_efficiency: 0.622
maxwell_fp32_efficiency: 0.77
kepler_fp32_efficiency: 0.46  # rests on gpemu-k80 alone
fp64_efficiency: 1.0  # ended on a bound
halved_tensor_efficiency: 0.971
volta_tensor_efficiency: 0.743
ampere_tensor_efficiency: 0.905  # rests on a100 alone
ada_tensor_efficiency: 0.562  # rests on l40s alone
hopper_tensor_efficiency: 0.908
blackwell_tensor_efficiency: 0.786
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.781
cdna3_tensor_efficiency: 0.598
power_slowdown: 0.214
pcie_card_share: 0.919
fp8_share: 0.771
blackwell_step_slowdown: 0.411
engine_fp8_speed: 1.26
# fp4_speed is frozen at its prior  # the data say less than the prior
tf32_share: 0.696
hopper_mma_share: 0.476
blackwell_mma_share: 0.221  # rests on b200 alone
rocblas_share: 0.611  # rests on lumi-mi250x alone
simt_tile_side: 22.9
simt_pipeline_depth: 78.8
simt_idle_elements: 3550.0
tensor_tile_side: 48.1  # rests on a100 alone
tensor_pipeline_depth: 103.0
tensor_idle_elements: 7630.0  # rests on a100 alone
persistent_tile_side: 61.3
persistent_pipeline_depth: 173.0
persistent_idle_elements: 6900.0
matmul_split_depth: 3950.0
matmul_bandwidth_share: 0.866
matmul_overlap: 3.08
matmul_seconds: 8.98e-07
unaligned_share: 0.303
alignment_power: 0.432  # rests on qwen alone
tf32_unaligned_factor: 1.8  # rests on sweeps alone
grouped_tile_side: 59.1  # the data say less than the prior
grouped_pipeline_depth: 193.0
grouped_matmul_seconds: 1.29e-05  # rests on sweeps alone
grouped_matmul_share: 0.832
grouped_bandwidth_share: 0.952
recurrent_idle_factor: 2.0  # rests on lstm alone
recurrent_step_seconds: 3.0e-06  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 205.0
cudnn_backward_attention_share: 0.665
cudnn_backward_edge_keys: 209.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 162.0
flash_backward_attention_share: 0.845
flash_backward_edge_keys: 136.0
efficient_attention_share: 0.403  # rests on sweeps alone
efficient_edge_keys: 87.5  # rests on sweeps alone
efficient_backward_attention_share: 0.291  # rests on sweeps alone
efficient_backward_edge_keys: 119.0  # rests on sweeps alone
efficient_fp32_attention_share: 0.214
efficient_fp32_edge_keys: 108.0
efficient_fp32_backward_attention_share: 0.23
efficient_fp32_backward_edge_keys: 62.0
softmax_score_cycles: 0.0622
attention_seconds: 4.38e-06
dropout_score_cycles: 0.135
wide_head_power: 0.807
attention_backward_seconds: 2.56e-06
dropout_score_backward_cycles: 0.0272
wide_head_backward_power: 0.669  # rests on gemma alone
cudnn_mask_factor: 1.59
attention_idle_elements: 8200.0
attention_backward_passes: 1.62
first_flash_share: 0.479  # rests on mosaic-a100-80gb alone
simt_conv_share: 0.667
simt_conv_share_data: 0.856
simt_conv_share_weight: 0.736
simt_conv_tile: 17.7
simt_conv_tile_data: 42.0
simt_conv_tile_weight: 81.5
simt_conv_step_bytes: 10.1
simt_conv_step_bytes_data: 16.3  # the data say less than the prior
simt_conv_step_bytes_weight: 12.3
simt_conv_pipeline_depth: 58.8
simt_stride_power: 0.0727  # the data say less than the prior
simt_stride_data_power: 0.958
simt_conv_idle_elements: 3360.0
tensor_conv_share: 0.953
tensor_conv_share_data: 1.0  # ended on a bound
tensor_conv_share_weight: 0.776
tensor_conv_tile: 78.6
tensor_conv_tile_data: 103.0
tensor_conv_tile_weight: 84.5
tensor_conv_step_bytes: 78.2
tensor_conv_step_bytes_data: 34.0
tensor_conv_step_bytes_weight: 26.9  # the data say less than the prior
tensor_conv_pipeline_depth: 28.8
tensor_stride_power: 0.0875  # the data say less than the prior
tensor_stride_data_power: 0.726
tensor_conv_idle_elements: 6020.0
simt_grouped_conv_share: 0.405
packed_groups_share: 0.666
conv_depth_padding_power: 0.209
conv_side_padding_power: 0.188
conv_split_depth: 3300.0
wide_conv_factor: 1.46  # rests on sweeps alone
first_layer_cycles: 0.997
first_layer_cycles_data: 3.15  # rests on sweeps alone
first_layer_cycles_weight: 0.582
simt_first_layer_factor: 0.688
simt_first_layer_stride_power: 0.277
ragged_conv_factor: 1.15
ragged_conv_backward_factor: 1.24
stem_factor: 0.362  # rests on resnet alone
tf32_stem_factor: 1.11
tf32_forward_factor: 0.714
conv_bandwidth_share: 0.947
conv_overlap: 2.2
conv_seconds: 2.17e-06
group_seconds: 2.68e-05  # rests on regnet alone
winograd_saving: 0.224
early_winograd_saving: 0.462
transpose_cycles: 0.325
unaligned_transpose_cycles: 0.43
filter_transpose_cycles: 1.06
image_padding_cycles: 11.0
native_depthwise_cycles: 1.35
native_depthwise_tap_cycles: 0.131
native_depthwise_strided_data_factor: 1.42
native_depthwise_weight_factor: 2.56
native_depthwise_seconds: 1.71e-06  # rests on sweeps alone
nchw_depthwise_cycles: 0.315
nchw_depthwise_tap_cycles: 0.0605
nchw_depthwise_weight_factor: 1.49
nchw_depthwise_seconds: 3.61e-06  # rests on sweeps alone
nhwc_depthwise_cycles: 0.0916
nhwc_depthwise_tap_cycles: 0.0379
nhwc_depthwise_strided_data_factor: 1.94  # rests on efficientnet alone
nhwc_depthwise_weight_factor: 1.15  # rests on convnext alone
nhwc_depthwise_seconds: 4.69e-06
wide_filter_factor: 1.86  # rests on convnext alone
wide_filter_fp32_factor: 16.9  # rests on convnext alone
fp64_conv_speed: 0.75
graphics_fp64_conv_speed: 2.0
pascal_simt_convolution_speed: 1.5
pascal_conv_memory_speed: 0.685
pascal_batch_norm_speed: 0.757
pascal_depthwise_speed: 0.812
pascal_pooling_speed: 0.888
pascal_strided_speed: 0.634
pascal_sum_speed: 0.954  # the data say less than the prior
pascal_launch_speed: 0.99  # the data say less than the prior
pascal_last_wave_speed: 0.231
volta_simt_convolution_speed: 1.15
volta_conv_memory_speed: 1.1  # the data say less than the prior
volta_convolution_speed: 0.915
volta_batch_norm_speed: 1.41
volta_tensor_tile_factor: 1.8  # rests on 2080ti-ira alone
volta_pointwise_transposes: 0.287  # the data say less than the prior
ampere_simt_convolution_speed: 1.47
ampere_conv_memory_speed: 1.05
ampere_convolution_speed: 1.06
ampere_transpose_speed: 0.915
ampere_batch_norm_speed: 1.12
ampere_depthwise_speed: 0.75  # rests on gpemu-a100 alone
ampere_launch_speed: 0.94
ampere_tensor_tile_factor: 0.352
ampere_pointwise_transposes: 0.389
