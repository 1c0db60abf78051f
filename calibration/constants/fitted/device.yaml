# Written by `make fit`. A remark marks each constant that deserves less trust.
kernel_seconds: 3.34e-06
clocks_above: 1.11
clocks_capped: 0.724  # rests on l4 alone
streaming_efficiency: 0.881
ecc_streaming_efficiency: 0.772
early_streaming_efficiency: 0.738  # rests on p100 alone
cache_saving: 0.44
normalization_bandwidth_share: 0.454
reduction_bandwidth_share: 0.409
copy_bandwidth_share: 0.46
fp32_efficiency: 0.898
wide_fp32_efficiency: 0.754
graphics_fp32_efficiency: 0.624
maxwell_fp32_efficiency: 0.833
kepler_fp32_efficiency: 0.417  # rests on gpemu-k80 alone
fp64_efficiency: 0.822
halved_tensor_efficiency: 0.97
volta_tensor_efficiency: 0.704
ampere_tensor_efficiency: 0.763
ada_tensor_efficiency: 0.663
hopper_tensor_efficiency: 0.7
blackwell_tensor_efficiency: 0.665
rtx_blackwell_tensor_efficiency: 0.763
cdna2_tensor_efficiency: 0.806  # rests on mi210 alone
cdna3_tensor_efficiency: 0.537
pcie_card_share: 0.858
fp8_share: 0.878
matmul_tile_side: 42.1  # rests on a100 alone
matmul_idle_elements: 9550.0  # rests on a100 alone
persistent_idle_elements: 1130.0
matmul_split_depth: 1270.0
matmul_bandwidth_share: 0.873
attention_share: 0.991
hopper_flash2_share: 0.554
blackwell_flash2_share: 0.271  # rests on b200 alone
attention_backward_share: 0.831
narrow_head_share: 0.855
attention_block_seconds: 5.05e-10
attention_idle_elements: 9310.0  # rests on rtx-5090 alone
winograd_saving: 0.495
grouped_share: 0.335
tensor_grouped_share: 0.495  # rests on timm-3090 alone
depthwise_share: 0.264
tile_channels: 4.01
tensor_tile_channels: 5.77
cudnn_fill_elements: 71300.0
cudnn_ramp_seconds: 7.75e-05
cudnn_call_seconds: 1.04e-05
cudnn_bandwidth_share: 0.956
depthwise_bandwidth_share: 0.0859
cudnn_depthwise_bandwidth_share: 0.36  # rests on timm-3090 alone
batch_norm_bandwidth_share: 0.697
channels_last_batch_norm_bandwidth_share: 0.894  # rests on timm-3090 alone
pooling_bandwidth_share: 0.334
transposed_share: 0.745
tf32_transposed_share: 0.554
