# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 1.66e-06
gap_seconds: 1.05e-06
clocks_above: 1.11
clocks_capped: 0.781
streaming_efficiency: 0.925
ecc_streaming_efficiency: 0.774
early_streaming_efficiency: 0.759  # rests on p100 alone
cache_saving: 0.425
cache_reach: 0.511
cached_latency_saving: 0.0775
streaming_overlap: 2.65
vector_cycles: 0.104
function_cycles: 0.256
converting_cycles: 0.432
converting_byte_cycles: 0.046
strided_cycles: 0.645
strided_byte_cycles: 0.0143
strided_seconds: 3.0e-07
strided_converting_cycles: 0.732
strided_converting_byte_cycles: 0.0554
transposing_cycles: 1.58
transposing_byte_cycles: 0.0294
concatenation_cycles: 0.344
strided_concatenation_cycles: 1.12
dropout_cycles: 0.417
# scan_passes is frozen at its prior  # the data say less than the prior
fused_passes: 1.34
gather_cycles: 0.217
element_gather_cycles: 0.821  # rests on deberta alone
scatter_add_cycles: 3.85  # rests on deberta alone
embedding_backward_cycles: 3.98
embedding_backward_seconds: 5.45e-05
index_put_cycles: 0.604
index_put_seconds: 1.01e-05
sort_cycles: 10.9
sort_seconds: 2.37e-05
row_sum_cycles: 0.372
row_sum_row_cycles: 32.2
row_sum_seconds: 2.88e-06
column_sum_cycles: 0.0991
column_sum_passes: 1.32
column_sum_seconds: 6.55e-06
softmax_cycles: 0.402
softmax_row_cycles: 21.9
softmax_backward_cycles: 0.385
softmax_backward_row_cycles: 10.4
layer_norm_cycles: 0.432
layer_norm_row_cycles: 365.0
layer_norm_backward_cycles: 1.64
layer_norm_backward_passes: 2.38
layer_norm_backward_seconds: 2.21e-06
group_norm_cycles: 1.54
group_norm_passes: 1.85
nhwc_batch_norm_cycles: 0.513
nhwc_batch_norm_passes: 1.47
nhwc_batch_norm_seconds: 4.02e-06
nhwc_batch_norm_backward_cycles: 0.641
nhwc_batch_norm_backward_passes: 1.52
nhwc_batch_norm_backward_seconds: 3.83e-06
pool_cycles: 0.958
pool_backward_cycles: 2.82
# sliding_pool_cycles is frozen at its prior  # the data say less than the prior
sliding_pool_backward_cycles: 8.03  # rests on inception alone
adaptive_pool_cycles: 17.7  # rests on alexnet alone
upsample_cycles: 1.67
interpolation_backward_cycles: 2.26
foreach_cycles: 0.125
foreach_byte_cycles: 0.0335
foreach_passes: 1.07
fused_optimizer_cycles: 1.13
fused_optimizer_passes: 1.14
8bit_optimizer_cycles: 7.4  # rests on llama alone
dequantize_cycles: 0.213  # rests on llama alone
column_sum_walk_cycles: 2.8
index_put_turn_cycles: 0.00894  # rests on gpt alone
ragged_channels_factor: 1.31
atomic_cycles: 0.133
batch_norm_chain_cycles: 1.3
batch_norm_cycles: 0.921
batch_norm_single_read_factor: 0.943
batch_norm_backward_chain_cycles: 2.8
batch_norm_backward_cycles: 0.988
batch_norm_backward_single_read_factor: 1.27
native_batch_norm_chain_cycles_factor: 1.22  # rests on efficientnet alone
native_batch_norm_cycles_factor: 1.7  # rests on efficientnet alone
batch_norm_overlap: 2.44
fp32_efficiency: 0.908
wide_fp32_efficiency: 0.755
graphics_fp32_efficiency: 0.622
maxwell_fp32_efficiency: 0.816
kepler_fp32_efficiency: 0.542  # rests on gpemu-k80 alone
fp64_efficiency: 0.746
halved_tensor_efficiency: 0.973
volta_tensor_efficiency: 0.749
ampere_tensor_efficiency: 0.916  # rests on a100 alone
ada_tensor_efficiency: 0.563  # rests on l40s alone
hopper_tensor_efficiency: 0.914
blackwell_tensor_efficiency: 0.787
rtx_blackwell_tensor_efficiency: 1.0  # ended on a bound; rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.787
cdna3_tensor_efficiency: 0.604
power_slowdown: 0.207
pcie_card_share: 0.914
fp8_share: 0.77
blackwell_step_slowdown: 0.391
engine_fp8_speed: 1.25
fp4_speed: 1.62  # the data say less than the prior
tf32_share: 0.725
tf32_weight_share: 0.675  # rests on sweeps alone
hopper_mma_share: 0.481
blackwell_mma_share: 0.224  # rests on b200 alone
rocblas_share: 0.604  # rests on lumi-mi250x alone
simt_tile_side: 34.0
simt_pipeline_depth: 86.8
simt_idle_elements: 2400.0
tensor_tile_side: 39.4  # rests on a100 alone
tensor_pipeline_depth: 120.0
tensor_idle_elements: 6190.0  # rests on a100 alone
persistent_tile_side: 47.3
persistent_pipeline_depth: 182.0
persistent_idle_elements: 4550.0
matmul_split_depth: 8490.0
matmul_bandwidth_share: 0.885
matmul_overlap: 2.99
matmul_seconds: 8.21e-07
unaligned_share: 0.308
alignment_power: 0.401  # rests on qwen alone
tf32_unaligned_factor: 1.8  # rests on sweeps alone
grouped_tile_side: 202.0
grouped_pipeline_depth: 186.0
grouped_matmul_seconds: 1.19e-05  # rests on sweeps alone
grouped_matmul_share: 0.871
grouped_bandwidth_share: 0.98
recurrent_idle_factor: 1.64  # rests on lstm alone
recurrent_step_seconds: 9.62e-06  # rests on lstm alone
cudnn_attention_share: 1.0  # ended on a bound
cudnn_edge_keys: 190.0
cudnn_backward_attention_share: 0.662
cudnn_backward_edge_keys: 249.0
flash_attention_share: 1.0  # ended on a bound
flash_edge_keys: 155.0
flash_backward_attention_share: 0.84
flash_backward_edge_keys: 161.0
efficient_attention_share: 0.397  # rests on sweeps alone
efficient_edge_keys: 87.3  # rests on sweeps alone
efficient_backward_attention_share: 0.282  # rests on sweeps alone
efficient_backward_edge_keys: 122.0  # rests on sweeps alone
efficient_fp32_attention_share: 0.233
efficient_fp32_edge_keys: 144.0
efficient_fp32_backward_attention_share: 0.218
efficient_fp32_backward_edge_keys: 59.2
softmax_score_cycles: 0.0705
attention_seconds: 4.21e-06
dropout_score_cycles: 0.145
least_head_width: 48.4  # rests on ddpm alone
wide_head_power: 0.808
attention_backward_seconds: 1.85e-06
dropout_score_backward_cycles: 0.0243
wide_head_backward_power: 0.671  # rests on gemma alone
cudnn_mask_factor: 1.58
attention_idle_elements: 7900.0
attention_backward_passes: 1.43
first_flash_share: 0.476  # rests on mosaic-a100-80gb alone
simt_conv_share: 0.714
simt_conv_share_data: 1.0  # ended on a bound
simt_conv_share_weight: 0.699
simt_conv_tile: 24.6
simt_conv_tile_data: 44.6
simt_conv_tile_weight: 35.8
simt_conv_step_bytes: 10.1
simt_conv_step_bytes_data: 15.9  # the data say less than the prior
simt_conv_step_bytes_weight: 17.2
simt_conv_pipeline_depth: 23.2
simt_stride_power: 0.0868
simt_stride_data_power: 1.43
simt_conv_idle_elements: 1460.0
tensor_conv_share: 0.925
tensor_conv_share_data: 0.739
tensor_conv_share_weight: 0.922
tensor_conv_tile: 75.6
tensor_conv_tile_data: 90.9
tensor_conv_tile_weight: 79.5
tensor_conv_step_bytes: 68.6
tensor_conv_step_bytes_data: 19.1
tensor_conv_step_bytes_weight: 32.2
tensor_conv_pipeline_depth: 41.2
tensor_stride_power: 0.0792  # the data say less than the prior
tensor_stride_data_power: 0.513
tensor_conv_idle_elements: 8030.0
simt_grouped_conv_share: 0.652
packed_groups_speed: 1.34  # rests on resnet alone
tf32_packed_groups_speed: 0.479  # rests on resnet alone
conv_depth_padding_power: 0.239
conv_side_padding_power: 0.105
conv_split_depth: 2690.0
wide_conv_factor: 1.37  # rests on sweeps alone
first_layer_cycles: 0.903
first_layer_cycles_data: 3.29
first_layer_cycles_weight: 0.598
simt_first_layer_factor: 0.949
simt_first_layer_stride_power: 0.248
ragged_conv_factor: 1.12
ragged_conv_backward_factor: 1.3
stem_factor: 0.469
tf32_stem_factor: 1.01
tf32_forward_factor: 0.749
conv_bandwidth_share: 0.96
conv_overlap: 2.13
conv_seconds: 2.23e-06
group_seconds: 2.67e-05  # rests on regnet alone
winograd_saving: 0.126
early_winograd_saving: 0.561
transpose_cycles: 0.31
unaligned_transpose_cycles: 0.382
filter_transpose_cycles: 0.927
image_padding_cycles: 11.3
native_depthwise_cycles: 1.45
native_depthwise_tap_cycles: 0.12
native_depthwise_strided_data_factor: 1.4
native_depthwise_weight_factor: 2.73
native_depthwise_seconds: 2.18e-06
nchw_depthwise_cycles: 0.194
nchw_depthwise_tap_cycles: 0.0818
nchw_depthwise_weight_factor: 1.6
nchw_depthwise_seconds: 3.78e-06
nhwc_depthwise_cycles: 0.1
nhwc_depthwise_tap_cycles: 0.0387
nhwc_depthwise_strided_data_factor: 1.91
nhwc_depthwise_weight_factor: 1.11  # rests on convnext alone
nhwc_depthwise_seconds: 5.01e-06
wide_filter_factor: 1.92  # rests on convnext alone
wide_filter_fp32_factor: 16.8  # rests on convnext alone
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
