# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.57e-06
gap_seconds: 7.97e-07
clocks_above: 1.11
clocks_capped: 0.782
streaming_efficiency: 0.925
ecc_streaming_efficiency: 0.774
early_streaming_efficiency: 0.759  # rests on p100 alone
cache_saving: 0.385
cache_reach: 0.512
cached_latency_saving: 0.0752
streaming_overlap: 2.69
vector_cycles: 0.106
function_cycles: 0.259
converting_cycles: 0.433
converting_byte_cycles: 0.0463
strided_cycles: 0.648
strided_byte_cycles: 0.0141
strided_seconds: 3.33e-07
strided_converting_cycles: 0.732
strided_converting_byte_cycles: 0.0558
transposing_cycles: 1.58
transposing_byte_cycles: 0.0292
concatenation_cycles: 0.341
strided_concatenation_cycles: 1.12
dropout_cycles: 0.419
# scan_passes is frozen at its prior  # the data say less than the prior
fused_passes: 1.21
gather_cycles: 0.219
element_gather_cycles: 0.822  # rests on deberta alone
scatter_add_cycles: 3.85  # rests on deberta alone
embedding_backward_cycles: 4.02
embedding_backward_seconds: 5.47e-05
index_put_cycles: 0.605
index_put_seconds: 1.08e-05
sort_cycles: 10.8
sort_seconds: 2.43e-05
row_sum_cycles: 0.371
row_sum_row_cycles: 32.2
row_sum_seconds: 2.93e-06
column_sum_cycles: 0.102
column_sum_passes: 1.33
column_sum_seconds: 6.56e-06
softmax_cycles: 0.416
softmax_row_cycles: 21.3
softmax_backward_cycles: 0.408
softmax_backward_row_cycles: 10.1
layer_norm_cycles: 0.436
layer_norm_row_cycles: 365.0
layer_norm_backward_cycles: 1.65
layer_norm_backward_passes: 2.39
layer_norm_backward_seconds: 2.22e-06
group_norm_cycles: 1.55
group_norm_passes: 1.86
nhwc_batch_norm_cycles: 0.522
nhwc_batch_norm_passes: 1.46
nhwc_batch_norm_seconds: 4.06e-06
nhwc_batch_norm_backward_cycles: 0.655
nhwc_batch_norm_backward_passes: 1.52
nhwc_batch_norm_backward_seconds: 3.88e-06
pool_cycles: 0.957
pool_backward_cycles: 2.82
# sliding_pool_cycles is frozen at its prior  # the data say less than the prior
sliding_pool_backward_cycles: 8.03  # rests on inception alone
adaptive_pool_cycles: 17.8  # rests on alexnet alone
upsample_cycles: 1.68
interpolation_backward_cycles: 2.27
foreach_cycles: 0.126
foreach_byte_cycles: 0.0328
foreach_passes: 1.09
fused_optimizer_cycles: 1.14
fused_optimizer_passes: 1.15
8bit_optimizer_cycles: 7.4  # rests on llama alone
dequantize_cycles: 0.214  # rests on llama alone
column_sum_walk_cycles: 2.82
index_put_turn_cycles: 0.00893  # rests on gpt alone
ragged_channels_factor: 1.31
atomic_cycles: 0.133
batch_norm_chain_cycles: 1.3
batch_norm_cycles: 0.925
batch_norm_single_read_factor: 0.941
batch_norm_backward_chain_cycles: 2.8
batch_norm_backward_cycles: 0.997
batch_norm_backward_single_read_factor: 1.26
native_batch_norm_chain_cycles_factor: 1.22  # rests on efficientnet alone
native_batch_norm_cycles_factor: 1.69  # rests on efficientnet alone
batch_norm_overlap: 2.42
fp32_efficiency: 0.908
wide_fp32_efficiency: 0.759
graphics_fp32_efficiency: 0.623
maxwell_fp32_efficiency: 0.777
kepler_fp32_efficiency: 0.511  # rests on gpemu-k80 alone
fp64_efficiency: 0.73
halved_tensor_efficiency: 0.972
volta_tensor_efficiency: 0.774
ampere_tensor_efficiency: 0.917  # rests on a100 alone
ada_tensor_efficiency: 0.562  # rests on l40s alone
hopper_tensor_efficiency: 0.913
blackwell_tensor_efficiency: 0.787
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.811
cdna3_tensor_efficiency: 0.621
power_slowdown: 0.207
pcie_card_share: 0.894
fp8_share: 0.769
blackwell_step_slowdown: 0.367
engine_fp8_speed: 1.27
# fp4_speed is frozen at its prior  # the data say less than the prior
tf32_share: 1.0  # ended on a bound
tf32_weight_share: 0.556  # rests on sweeps alone
hopper_mma_share: 0.477
blackwell_mma_share: 0.222  # rests on b200 alone
rocblas_share: 0.592  # rests on lumi-mi250x alone
simt_tile_side: 34.0
simt_pipeline_depth: 89.1
simt_idle_elements: 2370.0
tensor_tile_side: 38.1  # the data say less than the prior
tensor_pipeline_depth: 109.0
tensor_idle_elements: 6180.0  # rests on a100 alone
persistent_tile_side: 47.4
persistent_pipeline_depth: 181.0
persistent_idle_elements: 4420.0
matmul_split_depth: 9440.0
matmul_bandwidth_share: 0.884
matmul_overlap: 3.08
matmul_seconds: 1.07e-06
unaligned_share: 0.311
alignment_power: 0.401  # rests on qwen alone
tf32_unaligned_factor: 1.57  # rests on sweeps alone
grouped_tile_side: 205.0
grouped_pipeline_depth: 188.0
grouped_matmul_seconds: 1.21e-05  # rests on sweeps alone
grouped_matmul_share: 0.872
grouped_bandwidth_share: 0.98
recurrent_idle_factor: 3.8  # rests on lstm alone
recurrent_step_seconds: 5.53e-06  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 191.0
cudnn_backward_attention_share: 0.661
cudnn_backward_edge_keys: 246.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 153.0
flash_backward_attention_share: 0.849
flash_backward_edge_keys: 163.0
efficient_attention_share: 0.401  # rests on sweeps alone
efficient_edge_keys: 87.8  # rests on sweeps alone
efficient_backward_attention_share: 0.285  # rests on sweeps alone
efficient_backward_edge_keys: 121.0  # rests on sweeps alone
efficient_fp32_attention_share: 0.173
efficient_fp32_edge_keys: 151.0
efficient_fp32_backward_attention_share: 0.16
efficient_fp32_backward_edge_keys: 61.3
softmax_score_cycles: 0.0703
attention_seconds: 4.38e-06
dropout_score_cycles: 0.144
least_head_width: 48.5  # rests on ddpm alone
wide_head_power: 0.809
attention_backward_seconds: 1.89e-06
dropout_score_backward_cycles: 0.024
wide_head_backward_power: 0.672  # rests on gemma alone
cudnn_mask_factor: 1.58
attention_idle_elements: 8100.0
attention_backward_passes: 1.45
first_flash_share: 0.479  # rests on mosaic-a100-80gb alone
simt_conv_share: 0.7
simt_conv_share_data: 0.809
simt_conv_share_weight: 0.777
simt_conv_tile: 21.6
simt_conv_tile_data: 48.0
simt_conv_tile_weight: 76.7
simt_conv_step_bytes: 9.74
simt_conv_step_bytes_data: 16.3  # the data say less than the prior
simt_conv_step_bytes_weight: 11.9  # rests on resnet alone
simt_conv_pipeline_depth: 117.0
simt_stride_power: 0.0781  # the data say less than the prior
simt_stride_data_power: 0.872
simt_conv_idle_elements: 4200.0  # rests on sweeps alone
tensor_conv_share: 0.915
tensor_conv_share_data: 0.851
tensor_conv_share_weight: 0.811
tensor_conv_tile: 80.5
tensor_conv_tile_data: 85.2
tensor_conv_tile_weight: 80.4
tensor_conv_step_bytes: 43.2
tensor_conv_step_bytes_data: 16.9
tensor_conv_step_bytes_weight: 46.1
tensor_conv_pipeline_depth: 80.6
tensor_stride_power: 0.084  # the data say less than the prior
tensor_stride_data_power: 0.554
tensor_conv_idle_elements: 6700.0
simt_grouped_conv_share: 0.78
packed_groups_speed: 1.33  # rests on resnet alone
tf32_packed_groups_speed: 0.486  # rests on resnet alone
conv_depth_padding_power: 0.256
conv_side_padding_power: 0.0615
conv_split_depth: 1740.0
wide_conv_factor: 1.45  # rests on sweeps alone
first_layer_cycles: 0.913
first_layer_cycles_data: 3.35
first_layer_cycles_weight: 0.607
simt_first_layer_factor: 0.686
simt_first_layer_stride_power: 0.321  # rests on resnet alone
ragged_conv_factor: 1.13
ragged_conv_backward_factor: 1.3
stem_factor: 0.472
tf32_stem_factor: 1.01
tf32_backward_factor: 1.48
conv_bandwidth_share: 0.943
conv_overlap: 2.4
conv_seconds: 2.08e-06
group_seconds: 2.66e-05  # rests on regnet alone
winograd_saving: 0.22
early_winograd_saving: 0.549
transpose_cycles: 0.319
unaligned_transpose_cycles: 0.407
filter_transpose_cycles: 1.05
image_padding_cycles: 11.2
native_depthwise_cycles: 1.46
native_depthwise_tap_cycles: 0.119
native_depthwise_strided_data_factor: 1.4
native_depthwise_weight_factor: 2.72
native_depthwise_seconds: 2.17e-06  # rests on sweeps alone
nchw_depthwise_cycles: 0.19
nchw_depthwise_tap_cycles: 0.0824
nchw_depthwise_weight_factor: 1.61
nchw_depthwise_seconds: 3.89e-06
nhwc_depthwise_cycles: 0.101
nhwc_depthwise_tap_cycles: 0.0386
nhwc_depthwise_strided_data_factor: 1.91
nhwc_depthwise_weight_factor: 1.11  # rests on convnext alone
nhwc_depthwise_seconds: 5.29e-06
wide_filter_factor: 1.92  # rests on convnext alone
wide_filter_fp32_factor: 16.8  # rests on convnext alone
fp64_conv_speed: 0.669
graphics_fp64_conv_speed: 2.06
pascal_simt_convolution_speed: 1.21
pascal_conv_memory_speed: 0.794  # the data say less than the prior
pascal_batch_norm_speed: 0.837
pascal_depthwise_speed: 0.816
pascal_pooling_speed: 0.839
pascal_strided_speed: 0.592
pascal_sum_speed: 0.97  # the data say less than the prior
pascal_launch_speed: 0.878  # the data say less than the prior
pascal_last_wave_speed: 0.373
volta_simt_convolution_speed: 0.94  # rests on 2080ti-ira alone
volta_conv_memory_speed: 1.11  # the data say less than the prior
volta_convolution_speed: 0.917
volta_packed_groups_speed: 0.47  # rests on 2080ti-ira alone
volta_batch_norm_speed: 1.55
volta_tensor_tile_factor: 1.77  # rests on 2080ti-ira alone
volta_pointwise_transposes: 0.297  # the data say less than the prior
ampere_simt_convolution_speed: 1.43
ampere_conv_memory_speed: 1.07
ampere_convolution_speed: 1.1  # ended on a bound
ampere_transpose_speed: 0.948
ampere_batch_norm_speed: 1.19
ampere_depthwise_speed: 0.732  # rests on gpemu-a100 alone
ampere_launch_speed: 1.18
ampere_tensor_tile_factor: 0.409
ampere_pointwise_transposes: 0.534
