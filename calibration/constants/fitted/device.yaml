# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 2.93e-06
clocks_above: 1.11
clocks_capped: 0.832
streaming_efficiency: 0.882
ecc_streaming_efficiency: 0.775
early_streaming_efficiency: 0.738  # rests on p100 alone
cache_saving: 0.433
normalization_bandwidth_share: 0.493
reduction_bandwidth_share: 0.437
copy_bandwidth_share: 0.49
# fp32_efficiency is frozen at its prior
wide_fp32_efficiency: 0.754
graphics_fp32_efficiency: 0.625
maxwell_fp32_efficiency: 0.836
kepler_fp32_efficiency: 0.452  # rests on gpemu-k80 alone
fp64_efficiency: 0.885
halved_tensor_efficiency: 0.971
volta_tensor_efficiency: 0.704
ampere_tensor_efficiency: 0.784
ada_tensor_efficiency: 0.515  # rests on l40s alone
hopper_tensor_efficiency: 0.704
blackwell_tensor_efficiency: 0.66
rtx_blackwell_tensor_efficiency: 0.842  # rests on rtx-pro-6000-server alone
cdna2_tensor_efficiency: 0.8
cdna3_tensor_efficiency: 0.562
pcie_card_share: 0.887
fp8_share: 0.848
matmul_tile_side: 36.6  # rests on a100 alone
matmul_idle_elements: 11700.0  # rests on a100 alone
persistent_idle_elements: 1330.0
matmul_split_depth: 1330.0  # rests on a100 alone
matmul_bandwidth_share: 0.856
attention_share: 0.988
hopper_flash2_share: 0.566
blackwell_flash2_share: 0.282  # rests on b200 alone
attention_backward_share: 0.806
narrow_head_share: 0.853
attention_block_seconds: 5.07e-10
attention_idle_elements: 9190.0  # rests on rtx-5090 alone
winograd_saving: 0.491
grouped_share: 0.295
tensor_grouped_share: 0.489  # rests on timm-3090 alone
depthwise_share: 0.229
tile_channels: 3.77
tensor_tile_channels: 5.07
cudnn_fill_elements: 133000.0
cudnn_ramp_seconds: 6.72e-05
cudnn_call_seconds: 6.34e-06
cudnn_bandwidth_share: 0.962
depthwise_bandwidth_share: 0.0836
cudnn_depthwise_bandwidth_share: 0.366  # rests on timm-3090 alone
batch_norm_bandwidth_share: 0.665
channels_last_batch_norm_bandwidth_share: 0.886  # rests on timm-3090 alone
pooling_bandwidth_share: 0.324
transposed_share: 0.727
tf32_transposed_share: 0.586
