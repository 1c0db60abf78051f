# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.73e-06
gap_seconds: 8.63e-07
clocks_above: 1.11
clocks_capped: 0.781
streaming_efficiency: 0.925
ecc_streaming_efficiency: 0.774
early_streaming_efficiency: 0.759  # rests on p100 alone
cache_saving: 0.47
cache_reach: 0.522
cached_latency_saving: 0.134
streaming_overlap: 2.69
vector_cycles: 0.092
function_cycles: 0.203
converting_cycles: 0.428
converting_byte_cycles: 0.0485
strided_cycles: 0.653
strided_byte_cycles: 0.0124
strided_seconds: 3.7e-07
strided_converting_cycles: 0.733
strided_converting_byte_cycles: 0.0469
transposing_cycles: 1.65
transposing_byte_cycles: 0.0273
concatenation_cycles: 0.131  # the data say less than the prior
strided_concatenation_cycles: 1.12
dropout_cycles: 0.414
# scan_passes is frozen at its prior  # the data say less than the prior
fused_passes: 1.17  # rests on llama alone
gather_cycles: 0.224
embedding_backward_cycles: 3.23
embedding_backward_seconds: 9.96e-05
index_put_cycles: 0.625
index_put_seconds: 1.18e-05
sort_cycles: 12.0  # rests on qwen alone
sort_seconds: 2.42e-05
row_sum_cycles: 0.374
row_sum_row_cycles: 35.7
row_sum_seconds: 2.64e-06
column_sum_cycles: 0.126
column_sum_passes: 1.19
column_sum_seconds: 8.56e-06
softmax_cycles: 0.431
softmax_row_cycles: 30.3  # the data say less than the prior
softmax_backward_cycles: 0.504
softmax_backward_row_cycles: 32.5  # the data say less than the prior
layer_norm_cycles: 0.431
layer_norm_row_cycles: 366.0
layer_norm_backward_cycles: 1.97
layer_norm_backward_passes: 2.11
layer_norm_backward_seconds: 5.61e-06
group_norm_cycles: 1.52  # rests on sd alone
group_norm_passes: 1.76  # rests on sd alone
nhwc_batch_norm_cycles: 0.452
nhwc_batch_norm_passes: 1.55
nhwc_batch_norm_seconds: 4.46e-06
nhwc_batch_norm_backward_cycles: 0.718
nhwc_batch_norm_backward_passes: 1.55
nhwc_batch_norm_backward_seconds: 3.43e-06
pool_cycles: 0.881
pool_backward_cycles: 2.73
adaptive_pool_cycles: 18.4  # rests on alexnet alone
upsample_cycles: 0.92
interpolation_backward_cycles: 2.68  # rests on resnet alone
foreach_cycles: 0.12
foreach_byte_cycles: 0.0373
foreach_passes: 1.07
fused_optimizer_cycles: 1.19
fused_optimizer_passes: 1.13
8bit_optimizer_cycles: 7.42  # rests on llama alone
dequantize_cycles: 0.215  # rests on llama alone
column_sum_walk_cycles: 2.64
index_put_turn_cycles: 0.00883  # rests on gpt alone
# ragged_channels_factor is frozen at its prior  # rests on efficientnet alone
atomic_cycles: 0.135  # rests on resnet alone
batch_norm_chain_cycles: 1.3
batch_norm_cycles: 0.879
batch_norm_single_read_factor: 0.942
batch_norm_backward_chain_cycles: 2.81
batch_norm_backward_cycles: 0.944
batch_norm_backward_single_read_factor: 1.13
batch_norm_overlap: 2.14
fp32_efficiency: 0.908
wide_fp32_efficiency: 0.758
graphics_fp32_efficiency: 0.622
maxwell_fp32_efficiency: 0.816
kepler_fp32_efficiency: 0.542  # rests on gpemu-k80 alone
fp64_efficiency: 0.746
halved_tensor_efficiency: 0.971
volta_tensor_efficiency: 0.749
ampere_tensor_efficiency: 0.909  # rests on a100 alone
ada_tensor_efficiency: 0.562  # rests on l40s alone
hopper_tensor_efficiency: 0.907
blackwell_tensor_efficiency: 0.786
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.787
cdna3_tensor_efficiency: 0.602
power_slowdown: 0.212
pcie_card_share: 0.91
fp8_share: 0.772
blackwell_step_slowdown: 0.391
engine_fp8_speed: 1.25
fp4_speed: 1.62  # the data say less than the prior
tf32_share: 0.747
hopper_mma_share: 0.476
blackwell_mma_share: 0.221  # rests on b200 alone
rocblas_share: 0.604  # rests on lumi-mi250x alone
simt_tile_side: 24.8
simt_pipeline_depth: 81.5
simt_idle_elements: 3020.0
tensor_tile_side: 44.6  # rests on a100 alone
tensor_pipeline_depth: 106.0
tensor_idle_elements: 6920.0  # rests on a100 alone
persistent_tile_side: 61.5
persistent_pipeline_depth: 177.0
persistent_idle_elements: 5960.0
matmul_split_depth: 5710.0
matmul_bandwidth_share: 0.866
matmul_overlap: 3.2
matmul_seconds: 8.76e-07
unaligned_share: 0.304
alignment_power: 0.43  # rests on qwen alone
tf32_unaligned_factor: 1.74  # rests on sweeps alone
grouped_tile_side: 61.6  # the data say less than the prior
grouped_pipeline_depth: 195.0
grouped_matmul_seconds: 1.3e-05  # rests on sweeps alone
grouped_matmul_share: 0.83
grouped_bandwidth_share: 0.949
recurrent_idle_factor: 1.58  # rests on lstm alone
recurrent_step_seconds: 9.09e-06  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 207.0
cudnn_backward_attention_share: 0.666
cudnn_backward_edge_keys: 206.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 164.0
flash_backward_attention_share: 0.845
flash_backward_edge_keys: 135.0
efficient_attention_share: 0.403  # rests on sweeps alone
efficient_edge_keys: 88.0  # rests on sweeps alone
efficient_backward_attention_share: 0.291  # rests on sweeps alone
efficient_backward_edge_keys: 119.0  # rests on sweeps alone
efficient_fp32_attention_share: 0.199
efficient_fp32_edge_keys: 109.0
efficient_fp32_backward_attention_share: 0.214
efficient_fp32_backward_edge_keys: 62.1
softmax_score_cycles: 0.0621
attention_seconds: 4.35e-06
dropout_score_cycles: 0.134
wide_head_power: 0.805
attention_backward_seconds: 2.54e-06
dropout_score_backward_cycles: 0.0272
wide_head_backward_power: 0.668  # rests on gemma alone
cudnn_mask_factor: 1.59
attention_idle_elements: 8210.0
attention_backward_passes: 1.64
first_flash_share: 0.476  # rests on mosaic-a100-80gb alone
simt_conv_share: 0.661
simt_conv_share_data: 0.857
simt_conv_share_weight: 0.724
simt_conv_tile: 17.6
simt_conv_tile_data: 41.4
simt_conv_tile_weight: 81.1
simt_conv_step_bytes: 10.2
simt_conv_step_bytes_data: 16.3  # the data say less than the prior
simt_conv_step_bytes_weight: 12.2
simt_conv_pipeline_depth: 58.9
simt_stride_power: 0.0726  # the data say less than the prior
simt_stride_data_power: 0.96
simt_conv_idle_elements: 3310.0
tensor_conv_share: 0.937
tensor_conv_share_data: 0.959
tensor_conv_share_weight: 0.743
tensor_conv_tile: 80.4
tensor_conv_tile_data: 105.0
tensor_conv_tile_weight: 88.8
tensor_conv_step_bytes: 79.1
tensor_conv_step_bytes_data: 28.7  # the data say less than the prior
tensor_conv_step_bytes_weight: 23.1  # the data say less than the prior
tensor_conv_pipeline_depth: 28.8
tensor_stride_power: 0.0911  # the data say less than the prior
tensor_stride_data_power: 0.752
tensor_conv_idle_elements: 6310.0
simt_grouped_conv_share: 0.652
packed_groups_share: 0.648
conv_depth_padding_power: 0.205
conv_side_padding_power: 0.181
conv_split_depth: 3430.0
wide_conv_factor: 1.43  # rests on sweeps alone
first_layer_cycles: 0.993
first_layer_cycles_data: 3.22  # rests on sweeps alone
first_layer_cycles_weight: 0.582
simt_first_layer_factor: 0.686
simt_first_layer_stride_power: 0.276
ragged_conv_factor: 1.15
ragged_conv_backward_factor: 1.22
stem_factor: 0.37  # rests on resnet alone
tf32_stem_factor: 1.12
tf32_forward_factor: 0.751
conv_bandwidth_share: 0.951
conv_overlap: 2.17
conv_seconds: 2.0e-06
group_seconds: 2.68e-05  # rests on regnet alone
winograd_saving: 0.225
early_winograd_saving: 0.561
transpose_cycles: 0.301
unaligned_transpose_cycles: 0.406
filter_transpose_cycles: 1.01
image_padding_cycles: 11.1
native_depthwise_cycles: 1.34
native_depthwise_tap_cycles: 0.131
native_depthwise_strided_data_factor: 1.42
native_depthwise_weight_factor: 2.56
native_depthwise_seconds: 1.71e-06  # rests on sweeps alone
nchw_depthwise_cycles: 0.315
nchw_depthwise_tap_cycles: 0.0606
nchw_depthwise_weight_factor: 1.49
nchw_depthwise_seconds: 3.57e-06  # rests on sweeps alone
nhwc_depthwise_cycles: 0.0906
nhwc_depthwise_tap_cycles: 0.0379
nhwc_depthwise_strided_data_factor: 1.94  # rests on efficientnet alone
nhwc_depthwise_weight_factor: 1.15  # rests on convnext alone
nhwc_depthwise_seconds: 4.63e-06
wide_filter_factor: 1.87  # rests on convnext alone
wide_filter_fp32_factor: 16.9  # rests on convnext alone
fp64_conv_speed: 0.653
graphics_fp64_conv_speed: 1.96
pascal_simt_convolution_speed: 1.12
pascal_conv_memory_speed: 0.705
pascal_batch_norm_speed: 0.82
pascal_depthwise_speed: 0.823
pascal_pooling_speed: 0.808
pascal_strided_speed: 0.63
pascal_sum_speed: 0.964  # the data say less than the prior
pascal_launch_speed: 0.901  # the data say less than the prior
pascal_last_wave_speed: 0.475
volta_simt_convolution_speed: 0.938  # rests on 2080ti-ira alone
volta_conv_memory_speed: 1.13  # the data say less than the prior
volta_convolution_speed: 0.936
volta_batch_norm_speed: 1.56
volta_tensor_tile_factor: 1.73  # rests on 2080ti-ira alone
volta_pointwise_transposes: 0.301  # the data say less than the prior
ampere_simt_convolution_speed: 1.37
ampere_conv_memory_speed: 1.11
ampere_convolution_speed: 1.08
ampere_transpose_speed: 0.89
ampere_batch_norm_speed: 1.18
ampere_depthwise_speed: 0.743  # rests on gpemu-a100 alone
ampere_launch_speed: 1.2
ampere_tensor_tile_factor: 0.328
ampere_pointwise_transposes: 0.488
