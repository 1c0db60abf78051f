# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.68e-06
gap_seconds: 1.1e-06
clocks_above: 1.11
clocks_capped: 0.782
streaming_efficiency: 0.925
ecc_streaming_efficiency: 0.774
early_streaming_efficiency: 0.759  # rests on p100 alone
cache_saving: 0.427
cache_reach: 0.523
cached_latency_saving: 0.0778
streaming_overlap: 2.66
vector_cycles: 0.105
function_cycles: 0.256
converting_cycles: 0.434
converting_byte_cycles: 0.0457
strided_cycles: 0.646
strided_byte_cycles: 0.0142
strided_seconds: 3.05e-07
strided_converting_cycles: 0.731
strided_converting_byte_cycles: 0.0555
transposing_cycles: 1.58
transposing_byte_cycles: 0.0293
concatenation_cycles: 0.345
strided_concatenation_cycles: 1.12
dropout_cycles: 0.417
# scan_passes is frozen at its prior  # the data say less than the prior
fused_passes: 1.21
gather_cycles: 0.217
element_gather_cycles: 0.821  # rests on deberta alone
scatter_add_cycles: 3.85  # rests on deberta alone
embedding_backward_cycles: 4.03
embedding_backward_seconds: 5.4e-05
index_put_cycles: 0.604
# index_put_seconds is frozen at its prior
sort_cycles: 10.9
sort_seconds: 2.34e-05
row_sum_cycles: 0.373
row_sum_row_cycles: 32.1
row_sum_seconds: 2.87e-06
column_sum_cycles: 0.102
column_sum_passes: 1.33
column_sum_seconds: 6.51e-06
softmax_cycles: 0.413
softmax_row_cycles: 21.2
softmax_backward_cycles: 0.406
softmax_backward_row_cycles: 9.11
layer_norm_cycles: 0.432
layer_norm_row_cycles: 364.0
layer_norm_backward_cycles: 1.64
layer_norm_backward_passes: 2.38
layer_norm_backward_seconds: 2.22e-06
group_norm_cycles: 1.55
group_norm_passes: 1.85
nhwc_batch_norm_cycles: 0.515
nhwc_batch_norm_passes: 1.46
nhwc_batch_norm_seconds: 4.03e-06
nhwc_batch_norm_backward_cycles: 0.645
nhwc_batch_norm_backward_passes: 1.52
nhwc_batch_norm_backward_seconds: 3.83e-06
pool_cycles: 0.959
pool_backward_cycles: 2.83
# sliding_pool_cycles is frozen at its prior  # the data say less than the prior
sliding_pool_backward_cycles: 8.02  # rests on inception alone
adaptive_pool_cycles: 17.8  # rests on alexnet alone
upsample_cycles: 1.68
interpolation_backward_cycles: 2.24
foreach_cycles: 0.126
foreach_byte_cycles: 0.0325
foreach_passes: 1.09
fused_optimizer_cycles: 1.13
fused_optimizer_passes: 1.14
8bit_optimizer_cycles: 7.4  # rests on llama alone
dequantize_cycles: 0.213  # rests on llama alone
column_sum_walk_cycles: 2.81
index_put_turn_cycles: 0.00893  # rests on gpt alone
ragged_channels_factor: 1.31
atomic_cycles: 0.133
batch_norm_chain_cycles: 1.3
batch_norm_cycles: 0.918
batch_norm_single_read_factor: 0.946
batch_norm_backward_chain_cycles: 2.8
batch_norm_backward_cycles: 0.985
batch_norm_backward_single_read_factor: 1.28
native_batch_norm_chain_cycles_factor: 1.22  # rests on efficientnet alone
native_batch_norm_cycles_factor: 1.7  # rests on efficientnet alone
batch_norm_overlap: 2.43
fp32_efficiency: 0.908
wide_fp32_efficiency: 0.754
graphics_fp32_efficiency: 0.622
maxwell_fp32_efficiency: 0.838
kepler_fp32_efficiency: 0.546  # rests on gpemu-k80 alone
fp64_efficiency: 0.62
halved_tensor_efficiency: 0.972
volta_tensor_efficiency: 0.774
ampere_tensor_efficiency: 0.917  # rests on a100 alone
ada_tensor_efficiency: 0.562  # rests on l40s alone
hopper_tensor_efficiency: 0.914
blackwell_tensor_efficiency: 0.788
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.811
cdna3_tensor_efficiency: 0.621
power_slowdown: 0.209
pcie_card_share: 0.894
fp8_share: 0.772
blackwell_step_slowdown: 0.365
engine_fp8_speed: 1.26
fp4_speed: 1.61  # the data say less than the prior
tf32_share: 1.0  # ended on a bound
tf32_weight_share: 0.559  # rests on sweeps alone
hopper_mma_share: 0.476
blackwell_mma_share: 0.222  # rests on b200 alone
rocblas_share: 0.591  # rests on lumi-mi250x alone
simt_tile_side: 34.2
simt_pipeline_depth: 86.8
simt_idle_elements: 2180.0
tensor_tile_side: 39.5  # rests on a100 alone
tensor_pipeline_depth: 109.0
tensor_idle_elements: 5980.0  # rests on a100 alone
persistent_tile_side: 46.9
persistent_pipeline_depth: 183.0
persistent_idle_elements: 4450.0
matmul_split_depth: 9800.0
matmul_bandwidth_share: 0.882
matmul_overlap: 3.03
matmul_seconds: 7.78e-07
unaligned_share: 0.311
alignment_power: 0.401  # rests on qwen alone
tf32_unaligned_factor: 1.58  # rests on sweeps alone
grouped_tile_side: 204.0
grouped_pipeline_depth: 187.0
grouped_matmul_seconds: 1.18e-05  # rests on sweeps alone
grouped_matmul_share: 0.872
grouped_bandwidth_share: 0.979
recurrent_idle_factor: 3.82  # rests on lstm alone
recurrent_step_seconds: 5.16e-06  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 191.0
cudnn_backward_attention_share: 0.661
cudnn_backward_edge_keys: 246.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 152.0
flash_backward_attention_share: 0.848
flash_backward_edge_keys: 162.0
efficient_attention_share: 0.4  # rests on sweeps alone
efficient_edge_keys: 87.4  # rests on sweeps alone
efficient_backward_attention_share: 0.284  # rests on sweeps alone
efficient_backward_edge_keys: 121.0  # rests on sweeps alone
efficient_fp32_attention_share: 0.173
efficient_fp32_edge_keys: 150.0
efficient_fp32_backward_attention_share: 0.161
efficient_fp32_backward_edge_keys: 60.9
softmax_score_cycles: 0.0704
attention_seconds: 4.21e-06
dropout_score_cycles: 0.145
least_head_width: 48.6  # rests on ddpm alone
wide_head_power: 0.81
attention_backward_seconds: 1.85e-06
dropout_score_backward_cycles: 0.024
wide_head_backward_power: 0.672  # rests on gemma alone
cudnn_mask_factor: 1.58
attention_idle_elements: 7940.0
attention_backward_passes: 1.44
first_flash_share: 0.479  # rests on mosaic-a100-80gb alone
simt_conv_share: 0.752
simt_conv_share_data: 1.0  # ended on a bound
simt_conv_share_weight: 0.673
simt_conv_tile: 24.9
simt_conv_tile_data: 43.5
simt_conv_tile_weight: 35.1
simt_conv_step_bytes: 11.0
simt_conv_step_bytes_data: 15.9  # the data say less than the prior
simt_conv_step_bytes_weight: 16.5
simt_conv_pipeline_depth: 24.3
simt_stride_power: 0.0947
simt_stride_data_power: 1.43
simt_conv_idle_elements: 1260.0
tensor_conv_share: 0.921
tensor_conv_share_data: 0.748
tensor_conv_share_weight: 1.0  # ended on a bound
tensor_conv_tile: 77.1
tensor_conv_tile_data: 85.3
tensor_conv_tile_weight: 80.4
tensor_conv_step_bytes: 60.5
tensor_conv_step_bytes_data: 18.7
tensor_conv_step_bytes_weight: 54.2
tensor_conv_pipeline_depth: 47.9
tensor_stride_power: 0.0772  # the data say less than the prior
tensor_stride_data_power: 0.507
tensor_conv_idle_elements: 8270.0
simt_grouped_conv_share: 0.572
packed_groups_speed: 1.33  # rests on resnet alone
tf32_packed_groups_speed: 0.487  # rests on resnet alone
conv_depth_padding_power: 0.243
conv_side_padding_power: 0.0896
conv_split_depth: 2630.0
wide_conv_factor: 1.38  # rests on sweeps alone
first_layer_cycles: 0.91
first_layer_cycles_data: 3.21
first_layer_cycles_weight: 0.604
simt_first_layer_factor: 0.947
simt_first_layer_stride_power: 0.247
ragged_conv_factor: 1.13
ragged_conv_backward_factor: 1.3
stem_factor: 0.469
tf32_stem_factor: 1.0
tf32_backward_factor: 1.47
conv_bandwidth_share: 0.956
conv_overlap: 2.2
conv_seconds: 2.53e-06
group_seconds: 2.66e-05  # rests on regnet alone
winograd_saving: 0.129
early_winograd_saving: 0.581
transpose_cycles: 0.322
unaligned_transpose_cycles: 0.389
filter_transpose_cycles: 0.937
image_padding_cycles: 11.2
native_depthwise_cycles: 1.45
native_depthwise_tap_cycles: 0.12
native_depthwise_strided_data_factor: 1.4
native_depthwise_weight_factor: 2.73
native_depthwise_seconds: 2.19e-06
nchw_depthwise_cycles: 0.194
nchw_depthwise_tap_cycles: 0.0817
nchw_depthwise_weight_factor: 1.6
nchw_depthwise_seconds: 3.77e-06
nhwc_depthwise_cycles: 0.1
nhwc_depthwise_tap_cycles: 0.0387
nhwc_depthwise_strided_data_factor: 1.91
nhwc_depthwise_weight_factor: 1.11  # rests on convnext alone
nhwc_depthwise_seconds: 4.98e-06
wide_filter_factor: 1.92  # rests on convnext alone
wide_filter_fp32_factor: 16.8  # rests on convnext alone
fp64_conv_speed: 0.659
graphics_fp64_conv_speed: 1.81
pascal_simt_convolution_speed: 0.975
pascal_conv_memory_speed: 0.67
pascal_batch_norm_speed: 0.781
pascal_depthwise_speed: 0.774
pascal_pooling_speed: 0.83
pascal_strided_speed: 0.589
pascal_sum_speed: 0.964  # the data say less than the prior
pascal_launch_speed: 0.625
pascal_last_wave_speed: 0.228
volta_simt_convolution_speed: 0.784  # rests on 2080ti-ira alone
volta_conv_memory_speed: 1.12  # the data say less than the prior
volta_convolution_speed: 0.921
volta_packed_groups_speed: 0.483  # rests on 2080ti-ira alone
volta_batch_norm_speed: 1.38
volta_tensor_tile_factor: 1.76  # rests on 2080ti-ira alone
volta_pointwise_transposes: 0.292  # the data say less than the prior
ampere_simt_convolution_speed: 1.42
ampere_conv_memory_speed: 1.02
ampere_convolution_speed: 1.1  # ended on a bound
ampere_transpose_speed: 0.959
ampere_batch_norm_speed: 1.1
ampere_depthwise_speed: 0.717  # rests on gpemu-a100 alone
ampere_launch_speed: 1.3  # ended on a bound
ampere_tensor_tile_factor: 0.475
ampere_pointwise_transposes: 0.421
