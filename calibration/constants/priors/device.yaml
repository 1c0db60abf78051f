# The roofline. Written by hand.
# `value` is the prior of a constant that has a `range`: `make fit` starts there, and writes ../fitted/.
kernel_seconds:
  value: 3.0e-06
  range: [1.0e-06, 1.0e-05]
  unit: s
  meaning: the least device time of a kernel, the gap before it included
  source: a judgement
tiled_ramp_seconds:
  value: 1.0e-05
  range: [1.0e-06, 0.0001]
  unit: s
  meaning: arithmetic time at which a matmul or convolution fills half of the GPU
  source: a judgement
streaming_efficiency:
  value: 0.88
  range: [0.7, 0.95]
  unit: share of peak
  meaning: memory bandwidth that an element-wise kernel reaches
  source: a judgement
matmul_efficiency:
  value: 0.9
  range: [0.6, 1.05]
  unit: share of peak
  meaning: matmul on the ordinary cores
  source: a judgement
tensor_matmul_efficiency:
  value: 0.9
  range: [0.5, 1.2]
  unit: share of peak
  meaning: matmul on tensor cores; cards often clock above their rated boost
  source: a judgement
convolution_efficiency:
  value: 1.3
  range: [0.5, 3]
  unit: share of peak
  meaning: stride-1 spatial convolution on the ordinary cores; Winograd takes it past 1
  source: a judgement
pointwise_efficiency:
  value: 0.8
  range: [0.4, 1.2]
  unit: share of peak
  meaning: 1x1, strided and grouped convolution on the ordinary cores
  source: a judgement
depthwise_efficiency:
  value: 0.1
  range: [0.01, 0.6]
  unit: share of peak
  meaning: depthwise convolution, which never uses tensor cores
  source: a judgement
tensor_convolution_efficiency:
  value: 0.9
  range: [0.5, 1.3]
  unit: share of peak
  meaning: convolution on tensor cores
  source: a judgement
fp64_efficiency:
  value: 0.7
  range: [0.3, 1]
  unit: share of peak
  meaning: matmul and convolution in fp64
  source: a judgement
attention_share:
  value: 0.45
  range: [0.25, 0.8]
  unit: share of matmul's rate
  meaning: fused attention on the ordinary cores
  source: a judgement
recurrent_share:
  value: 0.7
  range: [0.2, 1]
  unit: share of matmul's rate
  meaning: cuDNN's recurrent layers, one time step after another
  source: a judgement
tile_channels:
  value: 8
  range: [0.5, 64]
  unit: channels
  meaning: channels per group at which a convolution on the ordinary cores runs at half its rate
  source: a judgement
tensor_tile_channels:
  value: 16
  range: [1, 128]
  unit: channels
  meaning: the same on tensor cores
  source: a judgement
tile_flops_per_element:
  value: 2000
  range: [200, 20000]
  unit: FLOP
  meaning: arithmetic done per element that a tiled kernel fetches again from memory
  source: a judgement
tiled_bandwidth_share:
  value: 0.7
  range: [0.3, 1]
  unit: share of the streaming rate
  meaning: a matmul or convolution that memory bounds
  source: a judgement
depthwise_bandwidth_share:
  value: 0.3
  range: [0.05, 1]
  unit: share of the streaming rate
  meaning: depthwise convolution
  source: a judgement
batch_norm_bandwidth_share:
  value: 0.65
  range: [0.3, 1]
  unit: share of the streaming rate
  meaning: batch norm, which reads its input twice
  source: a judgement
channels_last_batch_norm_bandwidth_share:
  value: 0.65
  range: [0.3, 1]
  unit: share of the streaming rate
  meaning: batch norm in channels-last
  source: a judgement
pooling_bandwidth_share:
  value: 0.4
  range: [0.08, 1]
  unit: share of the streaming rate
  meaning: pooling
  source: a judgement
reduction_bandwidth_share:
  value: 0.6
  range: [0.15, 1]
  unit: share of the streaming rate
  meaning: layer norm, softmax and sums
  source: a judgement
copy_bandwidth_share:
  value: 0.7
  range: [0.15, 1]
  unit: share of the streaming rate
  meaning: concatenations and strided copies
  source: a judgement
reorder_bandwidth_share:
  value: 1
  range: [0.5, 2]
  unit: share of the streaming rate
  meaning: reorders, as if every operand and result were transposed; cuDNN skips some
  source: a judgement
kepler_efficiency:
  value: 1
  range: [0.5, 1.3]
  unit: factor
  meaning: Kepler GPUs against Ampere, on all kernels
  source: a judgement
maxwell_efficiency:
  value: 1
  range: [0.5, 1.3]
  unit: factor
  meaning: Maxwell GPUs against Ampere, on all kernels
  source: a judgement
pascal_efficiency:
  value: 1
  range: [0.5, 1.3]
  unit: factor
  meaning: Pascal GPUs against Ampere, on all kernels
  source: a judgement
volta_efficiency:
  value: 1
  range: [0.5, 1.3]
  unit: factor
  meaning: Volta GPUs against Ampere, on all kernels
  source: a judgement
turing_efficiency:
  value: 1
  range: [0.5, 1.3]
  unit: factor
  meaning: Turing GPUs against Ampere, on all kernels
  source: a judgement
ada_efficiency:
  value: 1
  range: [0.5, 1.3]
  unit: factor
  meaning: Ada GPUs against Ampere, on all kernels
  source: a judgement
hopper_efficiency:
  value: 1
  range: [0.5, 1.3]
  unit: factor
  meaning: Hopper GPUs against Ampere, on all kernels
  source: a judgement
fill_elements:
  value: 20000
  range: [500, 1.0e+06]
  unit: elements
  meaning: activation size at which a matmul or convolution reaches half its rate, per 10 TFLOP/s of fp32
  source: a judgement
cache_saving:
  value: 0.5
  range: [0.1, 0.85]
  unit: share
  meaning: of its memory time, that a kernel saves when its tensors fit in the L2 cache
  source: a judgement
tf32_reorder_share:
  value: 0.7
  range: [0.1, 1.2]
  unit: share
  meaning: of those reorders, that cuDNN makes in TF32, where more of its kernels read NCHW
  source: a judgement
flash_attention_share:
  value: 0.6
  unit: share of matmul's rate
  meaning: fused attention in 16 bits
  source: 'general knowledge, unchecked: FlashAttention-2 reaches 50 to 70% of the peak of an A100'
clocks_above:
  value: 1.1
  range: [1, 1.16]
  unit: factor
  meaning: the clock of a consumer card under load, against its rated boost
  source: a judgement
clocks_capped:
  value: 0.7
  range: [0.45, 1]
  unit: factor
  meaning: the same for a card that its power limit holds back
  source: a judgement
cudnn_depthwise_bandwidth_share:
  value: 0.4
  range: [0.08, 1]
  unit: share of the streaming rate
  meaning: depthwise convolution in 16 bits or channels-last, which cuDNN runs
  source: a judgement
tf32_attention_share:
  value: 0.2
  range: [0.08, 0.6]
  unit: share of matmul's rate
  meaning: fused attention in TF32
  source: a judgement
tensor_grouped_share:
  value: 0.5
  range: [0.05, 1]
  unit: share
  meaning: of that, which a grouped convolution reaches
  source: a judgement
