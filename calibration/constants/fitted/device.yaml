# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.74e-06
gap_seconds: 8.63e-07
clocks_above: 1.11
clocks_capped: 0.804
streaming_efficiency: 0.93
ecc_streaming_efficiency: 0.771
early_streaming_efficiency: 0.75  # rests on p100 alone
cache_saving: 0.481
cache_reach: 0.508
cached_latency_saving: 0.133
streaming_overlap: 2.94
vector_cycles: 0.102
function_cycles: 0.224
converting_cycles: 0.42
converting_byte_cycles: 0.0521
strided_cycles: 0.656
strided_byte_cycles: 0.0144
strided_seconds: 2.8e-07
strided_converting_cycles: 0.721
strided_converting_byte_cycles: 0.0499
transposing_cycles: 0.856
transposing_byte_cycles: 0.0679
concatenation_cycles: 0.105  # the data say less than the prior
strided_concatenation_cycles: 1.2
dropout_cycles: 0.425
fused_passes: 1.19  # rests on llama alone
gather_cycles: 0.247
embedding_backward_cycles: 3.19
embedding_backward_seconds: 0.000101
index_put_cycles: 0.631
index_put_seconds: 1.24e-05
sort_cycles: 9.57  # rests on qwen alone
sort_seconds: 4.2e-05
row_sum_cycles: 0.377
row_sum_row_cycles: 35.6
row_sum_seconds: 2.81e-06
column_sum_cycles: 0.121
column_sum_passes: 1.23
column_sum_seconds: 8.88e-06
softmax_cycles: 0.618
softmax_row_cycles: 15.1  # the data say less than the prior
softmax_backward_cycles: 0.625
softmax_backward_row_cycles: 17.8  # the data say less than the prior
layer_norm_cycles: 0.456
layer_norm_row_cycles: 363.0
layer_norm_backward_cycles: 1.69
layer_norm_backward_row_cycles: 89.5
layer_norm_backward_passes: 2.13
layer_norm_backward_seconds: 1.23e-05
group_norm_cycles: 0.924  # rests on sd alone
group_norm_passes: 2.22  # rests on sd alone
nhwc_batch_norm_cycles: 0.484
nhwc_batch_norm_passes: 1.54
nhwc_batch_norm_seconds: 4.28e-06
nhwc_batch_norm_backward_cycles: 0.791
nhwc_batch_norm_backward_passes: 1.53
nhwc_batch_norm_backward_seconds: 2.68e-06
pool_cycles: 0.896
pool_backward_cycles: 2.74
adaptive_pool_cycles: 18.6  # rests on alexnet alone
upsample_cycles: 0.901
interpolation_backward_cycles: 2.83  # rests on resnet alone
foreach_cycles: 0.117
foreach_byte_cycles: 0.041
foreach_passes: 1.08
fused_optimizer_cycles: 1.23
fused_optimizer_passes: 1.15
8bit_optimizer_cycles: 7.43  # rests on llama alone
dequantize_cycles: 0.225  # rests on llama alone
column_sum_walk_cycles: 2.61
index_put_turn_cycles: 0.00848  # rests on gptoss alone
ragged_channels_factor: 1.23  # rests on efficientnet alone
atomic_cycles: 0.135  # rests on resnet alone
batch_norm_chain_cycles: 1.3
batch_norm_cycles: 0.889
batch_norm_single_read_factor: 0.935
batch_norm_backward_chain_cycles: 2.81
batch_norm_backward_cycles: 0.974
batch_norm_backward_single_read_factor: 1.18
batch_norm_overlap: 2.13
fp32_efficiency: 0.908
wide_fp32_efficiency: 0.749
graphics_fp32_efficiency: 0.621
maxwell_fp32_efficiency: 0.777
kepler_fp32_efficiency: 0.42  # rests on gpemu-k80 alone
fp64_efficiency: 0.977
halved_tensor_efficiency: 0.98
volta_tensor_efficiency: 0.747
ampere_tensor_efficiency: 0.934  # rests on a100 alone
ada_tensor_efficiency: 0.565  # rests on l40s alone
hopper_tensor_efficiency: 0.92
blackwell_tensor_efficiency: 0.794
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.802
cdna3_tensor_efficiency: 0.587
power_slowdown: 0.222
pcie_card_share: 0.903
fp8_share: 0.75
tf32_share: 0.769
hopper_mma_share: 0.48
blackwell_mma_share: 0.218  # rests on b200 alone
rocblas_share: 0.588  # rests on lumi-mi250x alone
simt_tile_side: 25.2
simt_pipeline_depth: 39.3
simt_idle_elements: 2270.0
tensor_tile_side: 58.2  # rests on a100 alone
tensor_pipeline_depth: 147.0
tensor_idle_elements: 6660.0  # rests on a100 alone
persistent_tile_side: 57.8
persistent_pipeline_depth: 198.0
persistent_idle_elements: 6140.0
matmul_split_depth: 5890.0
matmul_bandwidth_share: 0.863
matmul_overlap: 3.3
matmul_seconds: 9.21e-07
unaligned_share: 0.301
alignment_power: 0.418  # rests on qwen alone
tf32_unaligned_factor: 1.94  # rests on sweeps alone
grouped_tile_side: 72.8
grouped_pipeline_depth: 195.0
grouped_matmul_seconds: 1.22e-05  # rests on sweeps alone
grouped_matmul_share: 0.812
grouped_bandwidth_share: 0.957
recurrent_share: 0.197  # rests on lstm alone
recurrent_step_seconds: 3.54e-07  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 209.0
cudnn_backward_attention_share: 0.648
cudnn_backward_edge_keys: 167.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 174.0
flash_backward_attention_share: 0.846
flash_backward_edge_keys: 131.0
efficient_attention_share: 0.379  # rests on sweeps alone
efficient_edge_keys: 69.7  # rests on sweeps alone
efficient_backward_attention_share: 0.267  # rests on sweeps alone
efficient_backward_edge_keys: 85.4  # rests on sweeps alone
efficient_fp32_attention_share: 0.181
efficient_fp32_edge_keys: 95.9
efficient_fp32_backward_attention_share: 0.197
efficient_fp32_backward_edge_keys: 44.8
softmax_score_cycles: 0.0665
attention_seconds: 2.85e-06
dropout_score_cycles: 0.139
wide_head_power: 0.859  # rests on gemma alone
attention_backward_seconds: 2.38e-06
dropout_score_backward_cycles: 0.0215
wide_head_backward_power: 0.677  # rests on gemma alone
cudnn_mask_factor: 1.56
attention_idle_elements: 8220.0
attention_backward_passes: 1.85
first_flash_share: 0.466  # rests on mosaic-a100-80gb alone
simt_conv_share: 0.687
simt_conv_share_data: 0.832
simt_conv_share_weight: 1.0  # ended on a bound
simt_conv_tile: 14.8
simt_conv_tile_data: 7.5  # rests on sweeps alone
simt_conv_tile_weight: 66.1
simt_conv_step: 4.81
simt_conv_step_data: 4.37  # the data say less than the prior
simt_conv_step_weight: 0.577
simt_stride_power: 0.0842  # rests on alexnet alone
simt_stride_data_power: 1.21
simt_conv_idle_elements: 3350.0
tensor_conv_share: 1.0  # ended on a bound
tensor_conv_share_data: 0.708
tensor_conv_share_weight: 1.0  # ended on a bound
tensor_conv_tile: 83.8
tensor_conv_tile_data: 77.3
tensor_conv_tile_weight: 48.7
tensor_conv_step: 39.9
tensor_conv_step_data: 62.1
tensor_conv_step_weight: 39.4
tensor_stride_power: 0.281
tensor_stride_data_power: 0.498
tensor_conv_idle_elements: 6630.0
simt_grouped_conv_share: 0.388
packed_groups_share: 0.656
conv_depth_padding_power: 0.51
conv_side_padding_power: 0.23
conv_split_depth: 62500.0
conv_weight_split_depth: 9050.0
conv_bandwidth_share: 0.925
conv_overlap: 2.46
conv_seconds: 1.9e-06  # rests on sweeps alone
conv_seconds_data: 1.81e-06
conv_seconds_weight: 2.14e-06
group_seconds: 2.85e-05  # rests on regnet alone
winograd_saving: 0.117
early_winograd_saving: 0.537
transpose_cycles: 0.326
unaligned_transpose_cycles: 0.434
filter_transpose_cycles: 1.04
image_padding_cycles: 0.278
native_depthwise_cycles: 1.38
native_depthwise_tap_cycles: 0.131
native_depthwise_strided_data_factor: 1.42
native_depthwise_weight_factor: 2.56
native_depthwise_seconds: 8.95e-07  # rests on sweeps alone
nchw_depthwise_cycles: 0.296
nchw_depthwise_tap_cycles: 0.0672
nchw_depthwise_weight_factor: 1.37
nchw_depthwise_seconds: 4.41e-06  # rests on sweeps alone
nhwc_depthwise_cycles: 0.0713
nhwc_depthwise_tap_cycles: 0.0391
nhwc_depthwise_strided_data_factor: 1.98  # rests on efficientnet alone
nhwc_depthwise_weight_factor: 1.01  # rests on convnext alone
nhwc_depthwise_seconds: 5.07e-06
wide_filter_factor: 2.06  # rests on convnext alone
wide_filter_fp32_factor: 18.5  # rests on convnext alone
pascal_simt_convolution_speed: 1.19
pascal_batch_norm_speed: 0.706
pascal_depthwise_speed: 0.63
pascal_pooling_speed: 0.788
pascal_launch_speed: 0.842
pascal_last_wave_speed: 0.464
volta_simt_convolution_speed: 0.896  # rests on 2080ti-ira alone
volta_convolution_speed: 0.748  # rests on 2080ti-ira alone
volta_transpose_speed: 0.904  # rests on 2080ti-ira alone
volta_batch_norm_speed: 0.77
volta_depthwise_speed: 0.969  # the data say less than the prior
volta_cudnn_depthwise_speed: 1.01  # the data say less than the prior
volta_pooling_speed: 0.954  # the data say less than the prior
volta_launch_speed: 0.715  # the data say less than the prior
volta_last_wave_speed: 3.0  # ended on a bound; rests on 2080ti-ira alone
ampere_simt_convolution_speed: 1.24
ampere_convolution_speed: 1.26
ampere_transpose_speed: 0.942
ampere_batch_norm_speed: 0.885
ampere_nhwc_batch_norm_speed: 1.14  # rests on timm-3090 alone
ampere_depthwise_speed: 0.833  # rests on gpemu-a100 alone
ampere_cudnn_depthwise_speed: 1.09  # rests on timm-3090 alone
ampere_pooling_speed: 0.962
ampere_launch_speed: 0.428
ampere_last_wave_speed: 2.34  # rests on 3090-x4 alone
