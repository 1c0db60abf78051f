# The roofline; docs/maintainers/roofline.md gives the formulas. Written by hand.
# A constant that has a `range` is fitted. Its `value` is then the prior, and `source` says what the fit learns it from:
# `kernels` is measured operators and kernels, `runs` the published one-GPU runs, and `language runs` the published language models.

# Every kernel.
kernel_seconds: {value: 2.0e-06, range: [7.0e-08, 2.0e-05], unit: s, source: kernels, meaning: the least time of a kernel}
gap_seconds: {value: 1.0e-06, range: [3.0e-08, 1.0e-05], unit: s, source: kernels, meaning: the pause between two kernels of a stream}
clocks_above: {value: 1.1, range: [1, 1.25], unit: factor, source: kernels, meaning: 'the clock of a consumer card under load, against its rated boost'}
clocks_capped: {value: 0.7, range: [0.45, 1], unit: share, source: kernels, meaning: 'the same for a card of 70 to 150 W, which its power limit holds back'}

# Memory.
streaming_efficiency: {value: 0.85, range: [0.7, 1], unit: share, source: kernels, meaning: 'of the memory''s peak, that an element-wise kernel reaches'}
ecc_streaming_efficiency: {value: 0.8, range: [0.6, 1], unit: share, source: kernels, meaning: 'the same on GDDR with ECC, which every graphics chip but a GeForce is taken to use'}
early_streaming_efficiency: {value: 0.8, range: [0.6, 1], unit: share, source: kernels, meaning: the same before Volta}
cache_saving: {value: 0.5, range: [0.1, 1], unit: share, source: kernels, meaning: 'of its memory time, that a kernel saves when its tensors are in the L2 cache'}
cache_reach: {value: 0.5, range: [0.1, 1], unit: share, source: kernels, meaning: 'of the L2 cache, that a kernel''s tensors fill when half of that saving is left'}
cached_latency_saving: {value: 0.2, range: [0.02, 1], unit: share, source: kernels, meaning: 'of its cycles, that such a kernel saves'}
streaming_overlap: {value: 4, range: [1.5, 12], unit: power, source: kernels, meaning: 'of the norm that joins a streaming kernel''s memory time and its cycles'}

# Streaming routines. `cycles` are a multiprocessor's per element, `byte_cycles` per byte moved, and `row_cycles` per row.
# `passes` is its memory time over that of its bytes, and `seconds` what it takes however small it is.
vector_cycles: {value: 0.1, range: [0.005, 2], unit: cycles, source: kernels, meaning: element-wise on dense tensors of one type}
function_cycles: {value: 0.3, range: [0.015, 6], unit: cycles, source: kernels, meaning: the same with an exponential or the like}
converting_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: element-wise on dense tensors of mixed types}
converting_byte_cycles: {value: 0.05, range: [0.0025, 1], unit: cycles, source: kernels, meaning: the same routine}
strided_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: 'element-wise on sliced, permuted or broadcast tensors'}
strided_byte_cycles: {value: 0.05, range: [0.0025, 1], unit: cycles, source: kernels, meaning: the same routine}
strided_seconds: {value: 1.0e-06, range: [3.0e-08, 1.0e-05], unit: s, source: kernels, meaning: the same routine}
strided_converting_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: the same in mixed types}
strided_converting_byte_cycles: {value: 0.05, range: [0.0025, 1], unit: cycles, source: kernels, meaning: the same routine}
transposing_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: the same between memory formats}
transposing_byte_cycles: {value: 0.05, range: [0.0025, 1], unit: cycles, source: kernels, meaning: the same routine}
concatenation_cycles: {value: 0.2, range: [0.01, 4], unit: cycles, source: kernels, meaning: cat and stack}
strided_concatenation_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: the same on sliced or permuted tensors}
dropout_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: drawing random numbers}
scan_passes: {value: 2.5, range: [1, 6], unit: factor, source: language runs, meaning: 'a kernel of Mamba or of linear attention, whose small matmuls and dependent chunks keep it below the memory''s rate'}
fused_passes: {value: 1.1, range: [1, 3], unit: factor, source: kernels, meaning: a kernel that was generated or written for its layer}
gather_cycles: {value: 0.2, range: [0.01, 4], unit: cycles, source: kernels, meaning: looking up rows}
element_gather_cycles: {value: 0.7, range: [0.05, 10], unit: cycles, source: kernels, meaning: 'gather and scatter, which have an index for each element'}
scatter_add_cycles: {value: 2, range: [0.1, 40], unit: cycles, source: kernels, meaning: the same with atomic additions}
embedding_backward_cycles: {value: 2, range: [0.1, 40], unit: cycles, source: kernels, meaning: 'adding up an embedding''s gradient, after sorting the indices'}
embedding_backward_seconds: {value: 1.0e-04, range: [3.0e-06, 0.001], unit: s, source: kernels, meaning: the same routine}
index_put_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: the same for an indexed tensor}
index_put_seconds: {value: 1.0e-05, range: [3.0e-07, 1.0e-04], unit: s, source: kernels, meaning: the same routine}
sort_cycles: {value: 10, range: [0.5, 200], unit: cycles, source: kernels, meaning: sort and top-k}
sort_seconds: {value: 2.0e-05, range: [7.0e-07, 2.0e-04], unit: s, source: kernels, meaning: the same routine}
row_sum_cycles: {value: 0.3, range: [0.015, 6], unit: cycles, source: kernels, meaning: a sum along the innermost dimension}
row_sum_row_cycles: {value: 20, range: [1, 400], unit: cycles, source: kernels, meaning: the same routine}
row_sum_seconds: {value: 2.0e-06, range: [7.0e-08, 2.0e-05], unit: s, source: kernels, meaning: the same routine}
column_sum_cycles: {value: 0.2, range: [0.01, 4], unit: cycles, source: kernels, meaning: a sum that keeps the innermost dimension}
column_sum_passes: {value: 1.1, range: [1, 3], unit: factor, source: kernels, meaning: the same routine}
column_sum_seconds: {value: 5.0e-06, range: [2.0e-07, 5.0e-05], unit: s, source: kernels, meaning: the same routine}
softmax_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: softmax}
softmax_row_cycles: {value: 50, range: [2.5, 1000], unit: cycles, source: kernels, meaning: the same routine}
softmax_backward_cycles: {value: 0.3, range: [0.015, 6], unit: cycles, source: kernels, meaning: its backward}
softmax_backward_row_cycles: {value: 50, range: [2.5, 1000], unit: cycles, source: kernels, meaning: the same routine}
layer_norm_cycles: {value: 0.3, range: [0.015, 6], unit: cycles, source: kernels, meaning: layer norm}
layer_norm_row_cycles: {value: 300, range: [15, 6000], unit: cycles, source: kernels, meaning: the same routine}
layer_norm_backward_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: 'its backward, which reads twice'}
layer_norm_backward_passes: {value: 1.6, range: [1, 3], unit: factor, source: kernels, meaning: the same routine}
layer_norm_backward_seconds: {value: 5.0e-06, range: [2.0e-07, 5.0e-05], unit: s, source: kernels, meaning: the same routine}
group_norm_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: 'group norm, either way'}
group_norm_passes: {value: 1.5, range: [1, 3], unit: factor, source: kernels, meaning: the same routine}
nhwc_batch_norm_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: batch norm on channels-last tensors}
nhwc_batch_norm_passes: {value: 1.5, range: [1, 3], unit: factor, source: kernels, meaning: the same routine}
nhwc_batch_norm_seconds: {value: 5.0e-06, range: [2.0e-07, 5.0e-05], unit: s, source: kernels, meaning: the same routine}
nhwc_batch_norm_backward_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: its backward}
nhwc_batch_norm_backward_passes: {value: 1.6, range: [1, 3], unit: factor, source: kernels, meaning: the same routine}
nhwc_batch_norm_backward_seconds: {value: 5.0e-06, range: [2.0e-07, 5.0e-05], unit: s, source: kernels, meaning: the same routine}
pool_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: pooling}
pool_backward_cycles: {value: 2, range: [0.1, 40], unit: cycles, source: kernels, meaning: its backward}
sliding_pool_cycles: {value: 3, range: [0.15, 60], unit: cycles, source: kernels, meaning: 'average pooling at stride 1, whose window is taken to be 3x3'}
sliding_pool_backward_cycles: {value: 6, range: [0.3, 120], unit: cycles, source: kernels, meaning: its backward}
adaptive_pool_cycles: {value: 10, range: [0.5, 200], unit: cycles, source: kernels, meaning: 'adaptive pooling, either way'}
upsample_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: upsampling}
interpolation_backward_cycles: {value: 2, range: [0.1, 40], unit: cycles, source: kernels, meaning: the backward of bilinear upsampling}
foreach_cycles: {value: 0.2, range: [0.01, 4], unit: cycles, source: kernels, meaning: one operator over a list of tensors}
foreach_byte_cycles: {value: 0.02, range: [0.001, 0.4], unit: cycles, source: kernels, meaning: the same routine}
foreach_passes: {value: 1.05, range: [1, 3], unit: factor, source: kernels, meaning: the same routine}
fused_optimizer_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: 'a fused optimizer''s step'}
fused_optimizer_passes: {value: 1.05, range: [1, 3], unit: factor, source: kernels, meaning: the same routine}
8bit_optimizer_cycles: {value: 5, range: [0.25, 100], unit: cycles, source: kernels, meaning: 'the step of bitsandbytes'' Adam'}
dequantize_cycles: {value: 0.3, range: [0.015, 6], unit: cycles, source: kernels, meaning: unpacking 4-bit weights}
column_sum_walk_cycles: {value: 2, range: [0.1, 40], unit: cycles, source: kernels, meaning: 'one thread''s time per row of such a sum'}
index_put_turn_cycles: {value: 0.01, range: [5.0e-04, 0.2], unit: cycles, source: kernels, meaning: more for each other element that goes to the same address}
ragged_channels_factor: {value: 1.2, range: [1, 2], unit: factor, source: kernels, meaning: 'on the passes of batch norm in channels-last, if the channels are no multiple of 64'}
atomic_cycles: {value: 0.1, range: [0.005, 2], unit: cycles, source: kernels, meaning: 'an atomic addition, for each other one to the same address'}

# Batch norm on contiguous tensors.
batch_norm_chain_cycles: {value: 2, range: [0.1, 40], unit: cycles, source: kernels, meaning: 'per element of a channel, when its block has a multiprocessor to itself'}
batch_norm_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: 'per element, when blocks fill the GPU'}
batch_norm_single_read_factor: {value: 1, range: [0.3, 3], unit: factor, source: kernels, meaning: 'on those, when a channel fits in shared memory'}
batch_norm_backward_chain_cycles: {value: 2, range: [0.1, 40], unit: cycles, source: kernels, meaning: 'per element of a channel in backward, when its block has a multiprocessor to itself'}
batch_norm_backward_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: 'per element in backward, when blocks fill the GPU'}
batch_norm_backward_single_read_factor: {value: 1, range: [0.3, 3], unit: factor, source: kernels, meaning: 'on those in backward, when a channel fits in shared memory'}
native_batch_norm_chain_cycles_factor: {value: 1, range: [0.3, 4], unit: factor, source: kernels, meaning: 'on a lone block''s cycles, for PyTorch''s own kernels, which take bf16'}
native_batch_norm_cycles_factor: {value: 1.5, range: [0.4, 6], unit: factor, source: kernels, meaning: the same when blocks fill the GPU}
batch_norm_overlap: {value: 2, range: [1, 8], unit: power, source: kernels, meaning: of the norm that joins the two}

# Matmul. `simt` is the ordinary cores, `persistent` the tensor cores of Hopper and the B200, and `tensor` any others.
fp32_efficiency: {value: 0.9, range: [0.6, 1], unit: share, source: kernels, meaning: 'of the peak: fp32 with 64 lanes to a multiprocessor (P100, Volta, Turing, A100, CDNA 2)'}
wide_fp32_efficiency: {value: 0.8, range: [0.5, 1], unit: share, source: kernels, meaning: 'fp32 with 128 lanes (Hopper, B200, CDNA 3)'}
graphics_fp32_efficiency: {value: 0.7, range: [0.4, 1], unit: share, source: kernels, meaning: 'fp32 on graphics chips from Ampere on, where half of the lanes also do the integer work'}
maxwell_fp32_efficiency: {value: 0.8, range: [0.4, 1], unit: share, source: runs, meaning: 'fp32 on Maxwell and on Pascal''s graphics chips'}
kepler_fp32_efficiency: {value: 0.6, range: [0.2, 1], unit: share, source: runs, meaning: 'fp32 on Kepler, whose schedulers seldom fill a third of the lanes'}
fp64_efficiency: {value: 0.8, range: [0.3, 1], unit: share, source: runs, meaning: of the peak in fp64}
halved_tensor_efficiency: {value: 0.9, range: [0.7, 1], unit: share, source: kernels, meaning: 'of the peak: tensor cores that are sold at half of their chip''s rate or less'}
volta_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: the tensor cores of Volta and Turing}
ampere_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: the tensor cores of Ampere}
ada_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: the tensor cores of Ada}
hopper_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: the tensor cores of Hopper}
blackwell_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: the tensor cores of the B200 and its kin}
rtx_blackwell_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: 'the tensor cores of Blackwell''s graphics chips'}
cdna2_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: the tensor cores of CDNA 2}
cdna3_tensor_efficiency: {value: 0.75, range: [0.4, 1], unit: share, source: kernels, meaning: the tensor cores of CDNA 3 and later}
power_slowdown: {value: 0.2, range: [0.02, 1], unit: factor, source: kernels, meaning: 'the further time of tensor cores that are never idle, over their time at the datasheet''s peak'}
pcie_card_share: {value: 0.9, range: [0.6, 1], unit: share, source: kernels, meaning: 'of that, which a compute chip keeps on a PCIe card, with half of an SXM module''s power'}
fp8_share: {value: 0.85, range: [0.5, 1], unit: share, source: kernels, meaning: 'of the efficiency in 16 bits, that fp8 reaches of its own peak, without its casts'}
blackwell_step_slowdown: {value: 0.15, range: [0.02, 0.6], unit: factor, source: language runs, meaning: 'the further time of a B200''s tensor cores in long steps, over their time at the datasheet''s peak'}
engine_fp8_speed: {value: 1.2, range: [0.9, 1.4], unit: factor, source: language runs, meaning: 'Transformer Engine''s fp8 matmuls, over the ones that PyTorch calls'}
fp4_speed: {value: 1.6, range: [1, 2], unit: factor, source: language runs, meaning: 'the rate of a matmul in nvfp4 over that in fp8, whose peak is half as high'}
tf32_share: {value: 0.9, range: [0.5, 1], unit: share, source: kernels, meaning: the same for TF32}
tf32_weight_share: {value: 0.7, range: [0.3, 1], unit: share, source: kernels, meaning: 'of that from Hopper on, for a weight''s gradient'}
hopper_mma_share: {value: 0.65, range: [0.3, 1], unit: share, source: kernels, meaning: 'of Hopper''s rate, that kernels with Ampere''s instructions can reach'}
blackwell_mma_share: {value: 0.35, range: [0.1, 1], unit: share, source: kernels, meaning: the same on the B200 and its kin}
rocblas_share: {value: 0.7, range: [0.45, 1], unit: share, source: language runs, meaning: 'of hipBLASLt''s rate, that AMD''s matmuls reached on a model''s shapes before PyTorch 2.3'}
simt_tile_side: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: the side to which a thinner result is padded}
simt_pipeline_depth: {value: 16, range: [1, 260], unit: elements, source: kernels, meaning: 'the further depth in 16 bits that a tile''s start and end are worth'}
simt_idle_elements: {value: 8192, range: [510, 130000], unit: elements, source: kernels, meaning: results per multiprocessor that the last wave could have computed}
tensor_tile_side: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: the side to which a thinner result is padded}
tensor_pipeline_depth: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: 'the further depth in 16 bits that a tile''s start and end are worth'}
tensor_idle_elements: {value: 8192, range: [510, 130000], unit: elements, source: kernels, meaning: results per multiprocessor that the last wave could have computed}
persistent_tile_side: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: the side to which a thinner result is padded}
persistent_pipeline_depth: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: 'the further depth in 16 bits that a tile''s start and end are worth'}
persistent_idle_elements: {value: 4096, range: [260, 66000], unit: elements, source: kernels, meaning: results per multiprocessor that the last wave could have computed}
matmul_split_depth: {value: 2048, range: [130, 33000], unit: elements, source: kernels, meaning: the length of a sum beyond which cuBLAS splits it among idle multiprocessors}
matmul_bandwidth_share: {value: 0.8, range: [0.4, 1], unit: share, source: kernels, meaning: 'of the streaming rate, for a matmul that memory bounds'}
matmul_overlap: {value: 3, range: [1, 10], unit: power, source: kernels, meaning: of the norm that joins arithmetic and memory time}
matmul_seconds: {value: 2.0e-06, range: [7.0e-08, 2.0e-05], unit: s, source: kernels, meaning: what a matmul takes however small it is}
unaligned_share: {value: 0.3, range: [0.05, 1], unit: share, source: kernels, meaning: 'of the rate of Ampere''s instructions, where rows can be loaded only an element at a time'}
alignment_power: {value: 0.5, range: [0.05, 1.2], unit: power, source: kernels, meaning: how that share grows with the elements that can be loaded at once}
tf32_unaligned_factor: {value: 1.5, range: [0.5, 4], unit: factor, source: kernels, meaning: on that share in TF32}
grouped_tile_side: {value: 64, range: [4, 1000], unit: elements, source: kernels, meaning: the rows to which a smaller group of a grouped matmul is padded}
grouped_pipeline_depth: {value: 64, range: [4, 1000], unit: elements, source: kernels, meaning: 'the further depth that its tiles'' start and end are worth'}
grouped_matmul_seconds: {value: 1.0e-05, range: [3.0e-07, 1.0e-04], unit: s, source: kernels, meaning: what it takes however small it is}
grouped_matmul_share: {value: 0.85, range: [0.4, 1], unit: share, source: kernels, meaning: 'of a matmul''s rate, that a grouped one reaches'}
grouped_bandwidth_share: {value: 0.8, range: [0.3, 1], unit: share, source: kernels, meaning: 'of the streaming rate, for a grouped matmul that memory bounds'}
recurrent_idle_factor: {value: 1, range: [0.25, 4], unit: factor, source: kernels, meaning: 'idle work in a recurrent layer''s time step, over that in a matmul''s last wave'}
recurrent_step_seconds: {value: 4.0e-06, range: [1.0e-07, 4.0e-05], unit: s, source: kernels, meaning: 'each kernel of a recurrent layer''s time step'}

# Fused attention, by back end and pass. Shares are of the rate that the back end's instructions can reach.
cudnn_attention_share: {value: 0.9, range: [0.05, 1], unit: share, source: kernels, meaning: cudnn}
cudnn_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: cudnn'}
cudnn_backward_attention_share: {value: 0.9, range: [0.05, 1], unit: share, source: kernels, meaning: cudnn in backward}
cudnn_backward_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: cudnn in backward'}
flash_attention_share: {value: 0.85, range: [0.05, 1], unit: share, source: kernels, meaning: flash}
flash_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: flash'}
flash_backward_attention_share: {value: 0.85, range: [0.05, 1], unit: share, source: kernels, meaning: flash in backward}
flash_backward_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: flash in backward'}
efficient_attention_share: {value: 0.5, range: [0.05, 1], unit: share, source: kernels, meaning: efficient}
efficient_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: efficient'}
efficient_backward_attention_share: {value: 0.5, range: [0.05, 1], unit: share, source: kernels, meaning: efficient in backward}
efficient_backward_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: efficient in backward'}
efficient_fp32_attention_share: {value: 0.2, range: [0.05, 1], unit: share, source: kernels, meaning: efficient in fp32}
efficient_fp32_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: efficient in fp32'}
efficient_fp32_backward_attention_share: {value: 0.2, range: [0.05, 1], unit: share, source: kernels, meaning: efficient in fp32 in backward}
efficient_fp32_backward_edge_keys: {value: 128, range: [8, 2000], unit: elements, source: kernels, meaning: 'further keys that each query pays for: efficient in fp32 in backward'}
softmax_score_cycles: {value: 0.03, range: [0.0015, 0.6], unit: cycles, source: kernels, meaning: 'the softmax, per score'}
attention_seconds: {value: 3.0e-06, range: [1.0e-07, 3.0e-05], unit: s, source: kernels, meaning: what it takes however small it is}
dropout_score_cycles: {value: 0.1, range: [0.005, 2], unit: cycles, source: kernels, meaning: 'dropout, per score'}
least_head_width: {value: 45, range: [32, 64], unit: elements, source: kernels, meaning: a narrower head takes as long}
wide_head_power: {value: 0.2, range: [0.01, 1.5], unit: power, source: kernels, meaning: 'how the time per FLOP grows with a head''s width beyond 128'}
attention_backward_seconds: {value: 3.0e-06, range: [1.0e-07, 3.0e-05], unit: s, source: kernels, meaning: what it takes however small it is in backward}
dropout_score_backward_cycles: {value: 0.1, range: [0.005, 2], unit: cycles, source: kernels, meaning: 'dropout, per score in backward'}
wide_head_backward_power: {value: 0.2, range: [0.01, 1.5], unit: power, source: kernels, meaning: 'how the time per FLOP grows with a head''s width beyond 128 in backward'}
cudnn_mask_factor: {value: 1.4, range: [1, 3], unit: factor, source: kernels, meaning: 'on cuDNN''s time, with an explicit mask'}
attention_idle_elements: {value: 8192, range: [510, 130000], unit: elements, source: kernels, meaning: output per multiprocessor below which some stand idle}
attention_backward_passes: {value: 0.5, range: [0.05, 3], unit: factor, source: kernels, meaning: 'the memory time of backward''s helper kernels, over that of its tensors'}
simt_attention_share: {value: 0.5, unit: share, source: 'general knowledge, unchecked; about 7 TFLOP/s on a V100', meaning: 'of a matmul''s rate, on the ordinary cores'}
other_attention_share: {value: 0.6, unit: share, source: 'general knowledge, unchecked; about 45 TFLOP/s on a V100, and 75 on one die of an MI250X', meaning: 'of Ampere''s share, on Volta, Turing and CDNA'}
first_flash_share: {value: 0.5, range: [0.3, 1], unit: share, source: language runs, meaning: 'of FlashAttention-2''s rate, that the first one and its Triton port reached before PyTorch 2.1'}

# Convolutions. `data` and `weight` are the two gradients.
simt_conv_share: {value: 0.8, range: [0.1, 1], unit: share, source: kernels, meaning: 'of a matmul''s rate, on the ordinary cores'}
simt_conv_share_data: {value: 0.8, range: [0.1, 1], unit: share, source: kernels, meaning: 'the same for the input''s gradient'}
simt_conv_share_weight: {value: 0.8, range: [0.1, 1], unit: share, source: kernels, meaning: 'the same for the weight''s'}
simt_conv_tile: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: the channels to which fewer coming out are padded}
simt_conv_tile_data: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: 'the same for the input''s gradient'}
simt_conv_tile_weight: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: 'the same for the weight''s'}
simt_conv_step_bytes: {value: 16, range: [1, 512], unit: bytes, source: kernels, meaning: to which fewer channels going in are padded}
simt_conv_step_bytes_data: {value: 16, range: [1, 512], unit: bytes, source: kernels, meaning: 'the same for the input''s gradient'}
simt_conv_step_bytes_weight: {value: 16, range: [1, 512], unit: bytes, source: kernels, meaning: 'the same for the weight''s'}
simt_conv_pipeline_depth: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: 'the further depth in 16 bits that a tile''s start and end are worth'}
simt_stride_power: {value: 0.1, range: [0.005, 1], unit: power, source: kernels, meaning: how the time per FLOP grows with the stride}
simt_stride_data_power: {value: 1, range: [0.1, 2.5], unit: power, source: kernels, meaning: 'the same for the input''s gradient'}
simt_conv_idle_elements: {value: 8192, range: [510, 130000], unit: elements, source: kernels, meaning: results per multiprocessor that the last wave could have computed}
tensor_conv_share: {value: 0.8, range: [0.1, 1], unit: share, source: kernels, meaning: 'of a matmul''s rate, on tensor cores'}
tensor_conv_share_data: {value: 0.8, range: [0.1, 1], unit: share, source: kernels, meaning: 'the same for the input''s gradient'}
tensor_conv_share_weight: {value: 0.8, range: [0.1, 1], unit: share, source: kernels, meaning: 'the same for the weight''s'}
tensor_conv_tile: {value: 64, range: [4, 1000], unit: elements, source: kernels, meaning: the channels to which fewer coming out are padded}
tensor_conv_tile_data: {value: 64, range: [4, 1000], unit: elements, source: kernels, meaning: 'the same for the input''s gradient'}
tensor_conv_tile_weight: {value: 64, range: [4, 1000], unit: elements, source: kernels, meaning: 'the same for the weight''s'}
tensor_conv_step_bytes: {value: 32, range: [1, 512], unit: bytes, source: kernels, meaning: to which fewer channels going in are padded}
tensor_conv_step_bytes_data: {value: 32, range: [1, 512], unit: bytes, source: kernels, meaning: 'the same for the input''s gradient'}
tensor_conv_step_bytes_weight: {value: 32, range: [1, 512], unit: bytes, source: kernels, meaning: 'the same for the weight''s'}
tensor_conv_pipeline_depth: {value: 32, range: [2, 510], unit: elements, source: kernels, meaning: 'the further depth in 16 bits that a tile''s start and end are worth'}
tensor_stride_power: {value: 0.1, range: [0.005, 1], unit: power, source: kernels, meaning: how the time per FLOP grows with the stride}
tensor_stride_data_power: {value: 1, range: [0.1, 2.5], unit: power, source: kernels, meaning: 'the same for the input''s gradient'}
tensor_conv_idle_elements: {value: 8192, range: [510, 130000], unit: elements, source: kernels, meaning: results per multiprocessor that the last wave could have computed}
simt_grouped_conv_share: {value: 0.5, range: [0.05, 1], unit: share, source: runs, meaning: 'of the rate on the ordinary cores, for a grouped convolution'}
packed_groups_speed: {value: 1, range: [0.2, 4], unit: factor, source: kernels, meaning: 'on the rate that a whole tile would have, for narrow groups that share one'}
tf32_packed_groups_speed: {value: 1, range: [0.2, 4], unit: factor, source: kernels, meaning: the same in TF32}
conv_depth_padding_power: {value: 0.5, range: [0.02, 1.5], unit: power, source: kernels, meaning: how the time grows as the channels going in are rounded up to a tile}
conv_side_padding_power: {value: 0.5, range: [0.02, 1.5], unit: power, source: kernels, meaning: how the time grows as the channels coming out are rounded up to a tile}
conv_split_depth: {value: 4096, range: [260, 66000], unit: elements, source: kernels, meaning: 'the length of a weight''s sum beyond which cuDNN splits it'}
wide_conv_factor: {value: 1.5, range: [1, 5], unit: factor, source: kernels, meaning: 'on the time of tensor cores, beyond 5x5 or 3x3x3'}
first_layer_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: 'an image''s first layer, per element that it gathers for a tile of 64 channels'}
first_layer_cycles_data: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: 'the same for the input''s gradient'}
first_layer_cycles_weight: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: 'the same for the weight''s'}
simt_first_layer_factor: {value: 1, range: [0.3, 3], unit: factor, source: kernels, meaning: 'on the time of the ordinary cores, on an image'}
simt_first_layer_stride_power: {value: 0.4, range: [0.05, 1.5], unit: power, source: kernels, meaning: how that grows with the stride}
ragged_conv_factor: {value: 1.1, range: [1, 2], unit: factor, source: kernels, meaning: 'on the time of tensor cores, where the channels are no multiple of 64'}
ragged_conv_backward_factor: {value: 1.2, range: [1, 2], unit: factor, source: kernels, meaning: the same in backward}
stem_factor: {value: 0.5, range: [0.1, 1.5], unit: factor, source: kernels, meaning: 'on that, at stride 2 in 16 bits'}
tf32_stem_factor: {value: 0.7, range: [0.1, 1.5], unit: factor, source: kernels, meaning: the same in TF32}
tf32_backward_factor: {value: 1.3, range: [0.8, 2.5], unit: factor, source: kernels, meaning: on the time of a convolution's gradients in TF32}
conv_bandwidth_share: {value: 0.8, range: [0.2, 1], unit: share, source: kernels, meaning: 'of the streaming rate, for a convolution that memory bounds'}
conv_overlap: {value: 3, range: [1, 10], unit: power, source: kernels, meaning: of the norm that joins arithmetic and memory time}
conv_seconds: {value: 3.0e-06, range: [1.0e-07, 3.0e-05], unit: s, source: kernels, meaning: 'a convolution''s helper kernels'}
group_seconds: {value: 1.0e-05, range: [3.0e-07, 1.0e-04], unit: s, source: kernels, meaning: 'each group''s own kernels, where groups are not packed'}
winograd_saving: {value: 0.3, range: [0.02, 0.75], unit: share, source: kernels, meaning: 'of a stride-1 convolution''s FLOPs on the ordinary cores; 3x3 tiles of 2x2 save 0.56'}
early_winograd_saving: {value: 0.5, range: [0.2, 0.75], unit: share, source: runs, meaning: 'the same before Ampere, for which cuDNN has kernels tuned by hand'}
transpose_cycles: {value: 0.4, range: [0.02, 8], unit: cycles, source: kernels, meaning: 'a transpose to or from channels-last, per element'}
unaligned_transpose_cycles: {value: 0.6, range: [0.03, 12], unit: cycles, source: kernels, meaning: the same where a channel is no multiple of 16 bytes}
filter_transpose_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: more for each element of the weight}
image_padding_cycles: {value: 5, range: [0.25, 100], unit: cycles, source: kernels, meaning: 'padding an image''s channels, per pixel'}

# Depthwise convolutions: PyTorch's own kernel, and cuDNN's for either layout.
native_depthwise_cycles: {value: 1, range: [0.05, 20], unit: cycles, source: kernels, meaning: per element of the result}
native_depthwise_tap_cycles: {value: 0.15, range: [0.0075, 3], unit: cycles, source: kernels, meaning: more for each position in the filter}
native_depthwise_strided_data_factor: {value: 1, range: [0.1, 6], unit: factor, source: kernels, meaning: 'on those, for a strided input''s gradient'}
native_depthwise_weight_factor: {value: 2, range: [0.3, 10], unit: factor, source: kernels, meaning: 'on those, for the weight''s gradient'}
native_depthwise_seconds: {value: 3.0e-06, range: [1.0e-07, 3.0e-05], unit: s, source: kernels, meaning: what it takes however small it is}
nchw_depthwise_cycles: {value: 0.5, range: [0.025, 10], unit: cycles, source: kernels, meaning: per element of the result}
nchw_depthwise_tap_cycles: {value: 0.05, range: [0.0025, 1], unit: cycles, source: kernels, meaning: more for each position in the filter}
nchw_depthwise_strided_data_factor: {value: 1, unit: factor, source: this engine takes no stride, meaning: the same}
nchw_depthwise_weight_factor: {value: 2, range: [0.3, 10], unit: factor, source: kernels, meaning: 'on those, for the weight''s gradient'}
nchw_depthwise_seconds: {value: 3.0e-06, range: [1.0e-07, 3.0e-05], unit: s, source: kernels, meaning: what it takes however small it is}
nhwc_depthwise_cycles: {value: 0.3, range: [0.015, 6], unit: cycles, source: kernels, meaning: per element of the result}
nhwc_depthwise_tap_cycles: {value: 0.03, range: [0.0015, 0.6], unit: cycles, source: kernels, meaning: more for each position in the filter}
nhwc_depthwise_strided_data_factor: {value: 1, range: [0.1, 6], unit: factor, source: kernels, meaning: 'on those, for a strided input''s gradient'}
nhwc_depthwise_weight_factor: {value: 2, range: [0.3, 10], unit: factor, source: kernels, meaning: 'on those, for the weight''s gradient'}
nhwc_depthwise_seconds: {value: 3.0e-06, range: [1.0e-07, 3.0e-05], unit: s, source: kernels, meaning: what it takes however small it is}
wide_filter_factor: {value: 1.5, range: [0.5, 30], unit: factor, source: kernels, meaning: 'on the weight''s gradient in channels-last and 16 bits, beyond 5x5'}
wide_filter_fp32_factor: {value: 4, range: [0.5, 60], unit: factor, source: kernels, meaning: the same in 32 bits}

# Older GPUs get other kernels than the H100. No operator shows their speed, so the published one-GPU runs do.
fp64_conv_speed: {value: 1, range: [0.25, 2], unit: factor, source: runs, meaning: 'the speed of fp64 convolutions on compute chips, against the formula for fp32'}
graphics_fp64_conv_speed: {value: 1.5, range: [0.5, 4], unit: factor, source: runs, meaning: 'the same on graphics chips'}
pascal_simt_convolution_speed: {value: 1, range: [0.5, 3], unit: factor, source: runs, meaning: 'the speed of convolutions on the ordinary cores before Volta, against the H100''s formula'}
pascal_conv_memory_speed: {value: 1, range: [0.25, 1.3], unit: factor, source: runs, meaning: 'the speed of convolutions that memory bounds before Volta, against the H100''s formula'}
pascal_batch_norm_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of batch norm on contiguous tensors before Volta, against the H100''s formula'}
pascal_depthwise_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of PyTorch''s depthwise kernel before Volta, against the H100''s formula'}
pascal_pooling_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of pooling before Volta, against the H100''s formula'}
pascal_strided_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of strided kernels before Volta, against the H100''s formula'}
pascal_sum_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of sums before Volta, against the H100''s formula'}
pascal_launch_speed: {value: 1, range: [0.25, 1.3], unit: factor, source: runs, meaning: 'the speed of a kernel that does nothing before Volta, against the H100''s formula'}
pascal_last_wave_speed: {value: 1, range: [0.04, 3], unit: factor, source: runs, meaning: 'the speed of a convolution''s last wave before Volta, against the H100''s formula'}
volta_simt_convolution_speed: {value: 1, range: [0.5, 3], unit: factor, source: runs, meaning: 'the speed of convolutions on the ordinary cores on Volta and Turing, against the H100''s formula'}
volta_conv_memory_speed: {value: 1, range: [0.25, 1.3], unit: factor, source: runs, meaning: 'the speed of convolutions that memory bounds on Volta and Turing, against the H100''s formula'}
volta_convolution_speed: {value: 1, range: [0.5, 1.1], unit: factor, source: runs, meaning: 'the speed of convolutions on tensor cores on Volta and Turing, against the H100''s formula'}
volta_packed_groups_speed: {value: 0.7, range: [0.2, 1.5], unit: factor, source: runs, meaning: 'the speed of narrow groups on tensor cores on Volta and Turing, against the H100''s formula'}
volta_batch_norm_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of batch norm on contiguous tensors on Volta and Turing, against the H100''s formula'}
volta_tensor_tile_factor: {value: 0.6, range: [0.1, 2.5], unit: factor, source: runs, meaning: 'on the padding of channels, on tensor cores on Volta and Turing'}
volta_pointwise_transposes: {value: 0.4, range: [0.05, 1], unit: share, source: runs, meaning: 'of a 1x1 convolution''s transposes, that cuDNN makes on Volta and Turing'}
ampere_simt_convolution_speed: {value: 1, range: [0.5, 3], unit: factor, source: runs, meaning: 'the speed of convolutions on the ordinary cores on Ampere and Ada, against the H100''s formula'}
ampere_conv_memory_speed: {value: 1, range: [0.25, 1.3], unit: factor, source: runs, meaning: 'the speed of convolutions that memory bounds on Ampere and Ada, against the H100''s formula'}
ampere_convolution_speed: {value: 1, range: [0.5, 1.1], unit: factor, source: runs, meaning: 'the speed of convolutions on tensor cores on Ampere and Ada, against the H100''s formula'}
ampere_transpose_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of their transposes on Ampere and Ada, against the H100''s formula'}
ampere_batch_norm_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of batch norm on contiguous tensors on Ampere and Ada, against the H100''s formula'}
ampere_depthwise_speed: {value: 1, range: [0.4, 2], unit: factor, source: runs, meaning: 'the speed of PyTorch''s depthwise kernel on Ampere and Ada, against the H100''s formula'}
ampere_launch_speed: {value: 1, range: [0.25, 1.3], unit: factor, source: runs, meaning: 'the speed of a kernel that does nothing on Ampere and Ada, against the H100''s formula'}
ampere_tensor_tile_factor: {value: 0.6, range: [0.1, 2.5], unit: factor, source: runs, meaning: 'on the padding of channels, on tensor cores on Ampere and Ada'}
ampere_pointwise_transposes: {value: 0.4, range: [0.05, 1], unit: share, source: runs, meaning: 'of a 1x1 convolution''s transposes, that cuDNN makes on Ampere and Ada'}
