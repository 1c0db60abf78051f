# The roofline; docs/maintainers/roofline.md gives the formulas. Written by hand.
# `value` is the prior of a constant that has a `range`, and a judgement. `source` says what the fit then learns it from.

# Every kernel.
kernel_seconds:
  value: 3.0e-06
  range: [1.0e-06, 1.0e-05]
  unit: s
  meaning: the least device time of a kernel, the gap before it included
  source: fitted to calibration/kernels.csv
clocks_above:
  value: 1.1
  range: [1, 1.25]
  unit: factor
  meaning: the clock of a consumer card under load, against its rated boost
  source: fitted to calibration/kernels.csv
clocks_capped:
  value: 0.7
  range: [0.45, 1]
  unit: factor
  meaning: the same for a card of 70 to 150 W, which its power limit holds back
  source: fitted to calibration/kernels.csv

# Streaming.
streaming_efficiency:
  value: 0.85
  range: [0.7, 1]
  unit: share of peak
  meaning: memory bandwidth that an element-wise kernel reaches
  source: fitted to calibration/kernels.csv
ecc_streaming_efficiency:
  value: 0.8
  range: [0.6, 1]
  unit: share of peak
  meaning: the same on GDDR with ECC, which every graphics chip but a GeForce is taken to use
  source: fitted to calibration/kernels.csv
early_streaming_efficiency:
  value: 0.8
  range: [0.6, 1]
  unit: share of peak
  meaning: the same before Volta
  source: fitted to calibration/kernels.csv
cache_saving:
  value: 0.5
  range: [0.1, 1]
  unit: share
  meaning: of its memory time, that a kernel saves when its tensors fit in the L2 cache
  source: fitted to the one-GPU runs
normalization_bandwidth_share:
  value: 0.6
  range: [0.15, 1]
  unit: share of the streaming rate
  meaning: layer norm and softmax
  source: fitted to the one-GPU runs
reduction_bandwidth_share:
  value: 0.6
  range: [0.15, 1]
  unit: share of the streaming rate
  meaning: sums, such as the gradient of a bias
  source: fitted to the one-GPU runs
copy_bandwidth_share:
  value: 0.7
  range: [0.15, 1]
  unit: share of the streaming rate
  meaning: concatenations and strided copies
  source: fitted to the one-GPU runs

# Matmul.
fp32_efficiency:
  value: 0.9
  range: [0.6, 1]
  unit: share of peak
  meaning: fp32 with 64 lanes to a multiprocessor (P100, Volta, Turing, A100, CDNA 2)
  source: fitted to calibration/kernels.csv
wide_fp32_efficiency:
  value: 0.8
  range: [0.5, 1]
  unit: share of peak
  meaning: fp32 with 128 lanes (Hopper, B200, CDNA 3)
  source: fitted to calibration/kernels.csv
graphics_fp32_efficiency:
  value: 0.7
  range: [0.4, 1]
  unit: share of peak
  meaning: fp32 on graphics chips from Ampere on, where half of the lanes also do the integer work
  source: fitted to calibration/kernels.csv
maxwell_fp32_efficiency:
  value: 0.8
  range: [0.4, 1]
  unit: share of peak
  meaning: fp32 on Maxwell and on Pascal's graphics chips
  source: fitted to the one-GPU runs
kepler_fp32_efficiency:
  value: 0.6
  range: [0.2, 1]
  unit: share of peak
  meaning: fp32 on Kepler, whose schedulers seldom fill a third of the lanes
  source: fitted to the one-GPU runs
fp64_efficiency:
  value: 0.7
  range: [0.3, 1]
  unit: share of peak
  meaning: matmul and convolution in fp64
  source: fitted to the one-GPU runs
halved_tensor_efficiency:
  value: 0.9
  range: [0.7, 1]
  unit: share of peak
  meaning: tensor cores that are sold at half of their chip's rate or less
  source: fitted to calibration/kernels.csv
volta_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of Volta and Turing
  source: fitted to calibration/kernels.csv
ampere_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of Ampere
  source: fitted to calibration/kernels.csv
ada_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of Ada
  source: fitted to calibration/kernels.csv
hopper_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of Hopper
  source: fitted to calibration/kernels.csv
blackwell_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of the B200 and its kin
  source: fitted to calibration/kernels.csv
rtx_blackwell_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of Blackwell's graphics chips
  source: fitted to calibration/kernels.csv
cdna2_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of CDNA 2
  source: fitted to calibration/kernels.csv
cdna3_tensor_efficiency:
  value: 0.75
  range: [0.4, 1]
  unit: share of peak
  meaning: sustained, on the tensor cores of CDNA 3 and later
  source: fitted to calibration/kernels.csv
pcie_card_share:
  value: 0.9
  range: [0.6, 1]
  unit: share
  meaning: of that, which a compute chip keeps on a PCIe card, with half of an SXM module's power
  source: fitted to calibration/kernels.csv
fp8_share:
  value: 0.85
  range: [0.5, 1]
  unit: share
  meaning: of the efficiency in 16 bits, that fp8 reaches of its own peak; casts are not included
  source: fitted to calibration/kernels.csv
matmul_tile_side:
  value: 32
  range: [4, 256]
  unit: elements
  meaning: the side to which a thinner result is padded
  source: fitted to calibration/kernels.csv
matmul_idle_elements:
  value: 8192
  range: [500, 65536]
  unit: elements
  meaning: results per multiprocessor that the last wave could have computed; half of a tile
  source: fitted to calibration/kernels.csv
persistent_idle_elements:
  value: 4096
  range: [100, 65536]
  unit: elements
  meaning: the same on Hopper's and the B200's tensor cores, whose kernels share out the tiles themselves
  source: fitted to calibration/kernels.csv
matmul_split_depth:
  value: 2048
  range: [128, 32768]
  unit: elements
  meaning: the length of a sum beyond which cuBLAS splits it among idle multiprocessors
  source: fitted to calibration/kernels.csv
matmul_bandwidth_share:
  value: 0.8
  range: [0.4, 1]
  unit: share of the streaming rate
  meaning: a matmul that memory bounds
  source: fitted to calibration/kernels.csv

# Fused attention.
attention_share:
  value: 0.8
  range: [0.4, 1]
  unit: share of matmul's rate
  meaning: forward in 16 bits, on long sequences with heads of 128, by the GPU's best kernel
  source: fitted to calibration/kernels.csv
hopper_flash2_share:
  value: 0.6
  range: [0.2, 1]
  unit: share of matmul's rate
  meaning: the same by FlashAttention-2 on Hopper
  source: fitted to calibration/kernels.csv
blackwell_flash2_share:
  value: 0.4
  range: [0.1, 1]
  unit: share of matmul's rate
  meaning: the same by FlashAttention-2 on the B200 and its kin
  source: fitted to calibration/kernels.csv
other_attention_share:
  value: 0.5
  unit: share of matmul's rate
  meaning: the same on Volta, Turing and CDNA
  source: 'general knowledge, unchecked: about 45 TFLOP/s on a V100, and 75 on one die of an MI250X'
fp32_attention_share:
  value: 0.5
  unit: share of matmul's rate
  meaning: the same on the ordinary cores
  source: 'general knowledge, unchecked: about 7 TFLOP/s on a V100'
tf32_attention_share:
  value: 0.25
  unit: share of matmul's rate
  meaning: the same in 32 bits from Ampere on
  source: three products in TF32 for each (gemm_kernel_utils.h), at three quarters of their rate; a judgement
attention_backward_share:
  value: 0.8
  range: [0.5, 1]
  unit: share of forward's rate
  meaning: backward, counted as 2.5 times the FLOPs
  source: fitted to calibration/kernels.csv
narrow_head_share:
  value: 0.8
  range: [0.5, 1]
  unit: share
  meaning: of its rate, that attention keeps for each halving of the head below 128
  source: fitted to calibration/kernels.csv
attention_block_seconds:
  value: 5.0e-10
  range: [5.0e-11, 5.0e-09]
  unit: s
  meaning: a multiprocessor's time per element of the output, however few the keys
  source: fitted to calibration/kernels.csv
attention_idle_elements:
  value: 8192
  range: [500, 131072]
  unit: elements
  meaning: output per multiprocessor at which attention reaches half its rate
  source: fitted to calibration/kernels.csv

# cuDNN and the other layers of a CNN. A transformer reads none of these.
winograd_saving:
  value: 0.55
  range: [0.2, 0.75]
  unit: share
  meaning: of a stride-1 convolution's FLOPs; 3x3 tiles of 2x2 save 0.56, and of 4x4 0.75
  source: fitted to the one-GPU runs
grouped_share:
  value: 0.5
  range: [0.05, 1]
  unit: share of matmul's rate
  meaning: grouped convolution on the ordinary cores
  source: fitted to the one-GPU runs
tensor_grouped_share:
  value: 0.5
  range: [0.05, 1]
  unit: share of matmul's rate
  meaning: the same on tensor cores
  source: fitted to the one-GPU runs
depthwise_share:
  value: 0.1
  range: [0.01, 1]
  unit: share of matmul's rate
  meaning: depthwise convolution, which never uses tensor cores
  source: fitted to the one-GPU runs
tile_channels:
  value: 8
  range: [0.5, 64]
  unit: channels
  meaning: channels per group at which a convolution on the ordinary cores runs at half its rate
  source: fitted to the one-GPU runs
tensor_tile_channels:
  value: 16
  range: [1, 128]
  unit: channels
  meaning: the same on tensor cores
  source: fitted to the one-GPU runs
cudnn_fill_elements:
  value: 20000
  range: [500, 1000000.0]
  unit: elements
  meaning: the activation size at which a convolution reaches half its rate
  source: fitted to the one-GPU runs
cudnn_ramp_seconds:
  value: 1.0e-05
  range: [1.0e-07, 0.0003]
  unit: s
  meaning: arithmetic time at which a convolution fills half of the GPU
  source: fitted to the one-GPU runs
cudnn_call_seconds:
  value: 6.0e-06
  range: [1.0e-06, 5.0e-05]
  unit: s
  meaning: a call's helper kernels, which prepare offsets and filters
  source: fitted to the one-GPU runs
cudnn_bandwidth_share:
  value: 0.7
  range: [0.2, 1]
  unit: share of the streaming rate
  meaning: a convolution that memory bounds
  source: fitted to the one-GPU runs
depthwise_bandwidth_share:
  value: 0.3
  range: [0.05, 1]
  unit: share of the streaming rate
  meaning: depthwise convolution by PyTorch's own kernel
  source: fitted to the one-GPU runs
cudnn_depthwise_bandwidth_share:
  value: 0.4
  range: [0.08, 1]
  unit: share of the streaming rate
  meaning: depthwise convolution in 16 bits or channels-last, which cuDNN runs
  source: fitted to the one-GPU runs
batch_norm_bandwidth_share:
  value: 0.65
  range: [0.3, 1]
  unit: share of the streaming rate
  meaning: batch norm, which reads its input twice
  source: fitted to the one-GPU runs
channels_last_batch_norm_bandwidth_share:
  value: 0.65
  range: [0.3, 1]
  unit: share of the streaming rate
  meaning: batch norm in channels-last
  source: fitted to the one-GPU runs
pooling_bandwidth_share:
  value: 0.4
  range: [0.08, 1]
  unit: share of the streaming rate
  meaning: pooling
  source: fitted to the one-GPU runs
transposed_share:
  value: 0.8
  range: [0.2, 1]
  unit: share
  meaning: of a contiguous convolution's operands and results, that cuDNN transposes for tensor cores
  source: fitted to the one-GPU runs
tf32_transposed_share:
  value: 0.6
  range: [0.1, 1]
  unit: share
  meaning: the same in TF32, where more of its kernels read NCHW
  source: fitted to the one-GPU runs
