# Launching operators on one device. Written by hand.
# `value` is the prior of a constant that has a `range`: `make fit` starts there, and writes ../fitted/.
# tools/fit_host.py fits those whose source is a table in calibration/gpu/. Operators' priors are 0.7 times what
# torch.profiler showed for them, which is the ratio of ResNet-50's plain forward to its profiled one.
launch_seconds:
  value: 9.5e-06
  unit: s
  meaning: host time of one small element-wise operator, as `make calibrate` measures it; the unit `launches`
  source: 8.9, 10.7 and 11.6 us on three of the five hosts of calibration/gpu/, whose usual speed is the default
operator_launches:
  value: 1.3
  range: [0.7, 2.6]
  unit: launches
  meaning: an operator that launches one kernel, with the allocation of its result
  source: calibration/gpu/steps.csv
view_launches:
  value: 0.25
  range: [0.08, 0.8]
  unit: launches
  meaning: an operator that launches no kernel
  source: calibration/gpu/steps.csv
cast_launches:
  value: 1.5
  range: [0.75, 3]
  unit: launches
  meaning: a change of type, such as autocast's
  source: calibration/gpu/steps.csv
kernel_launches:
  value: 0.6
  range: [0.25, 1.5]
  unit: launches
  meaning: each further kernel of one operator
  source: calibration/gpu/steps.csv
convolution_launches:
  value: 6
  range: [3, 12]
  unit: launches
  meaning: a convolution whose plan is known, or one of its two gradients
  source: calibration/gpu/steps.csv
normalization_launches:
  value: 3.5
  range: [1.8, 7]
  unit: launches
  meaning: a batch, group or layer norm
  source: calibration/gpu/steps.csv
matmul_launches:
  value: 3
  range: [1.8, 5]
  unit: launches
  meaning: a matmul through cuBLAS
  source: calibration/gpu/steps.csv
attention_launches:
  value: 10
  range: [6, 17]
  unit: launches
  meaning: fused attention, with the choice of its back end
  source: calibration/gpu/steps.csv
recurrent_launches:
  value: 30
  range: [5, 180]
  unit: launches
  meaning: a whole cuDNN RNN layer, which launches kernels for every time step
  source: calibration/gpu/steps.csv
python_operator_launches:
  value: 6
  range: [1.5, 24]
  unit: launches
  meaning: an operator of bitsandbytes, Liger or Transformer Engine, which a Python autograd function launches
  source: calibration/gpu/steps.csv
region_launches:
  value: 20
  range: [4, 100]
  unit: launches
  meaning: entering a compiled region in either pass; its guards, AOTAutograd's wrappers and the checks of its inputs
  source: calibration/gpu/steps.csv
generated_launches:
  value: 1
  range: [0.25, 4]
  unit: launches
  meaning: what each kernel adds in compiled code, whose Python wrapper allocates, checks sizes and calls Triton
  source: calibration/gpu/steps.csv
module_call_launches:
  value: 0.6
  range: [0.15, 2.4]
  unit: launches
  meaning: Python time of one nn.Module call, its forward's own lines included
  source: calibration/gpu/steps.csv
autocast_launches:
  value: 0.5
  range: [0.1, 2.5]
  unit: launches
  meaning: autocast's dispatch of a convolution, a matmul or attention, without its casts
  source: calibration/gpu/steps.csv
dtensor_launches:
  value: 40
  range: [10, 160]
  unit: launches
  meaning: DTensor's Python around a matmul or a norm of an eager model under tensor parallelism, in either pass
  source: calibration/gpu/one-rank.csv
graph_node_launches:
  value: 0.3
  range: [0.1, 0.9]
  unit: launches
  meaning: in forward, making an operator's autograd node and saving its tensors
  source: calibration/gpu/steps.csv
autograd_node_launches:
  value: 0.5
  range: [0.2, 1.2]
  unit: launches
  meaning: in backward, scheduling one autograd node and freeing what it saved
  source: calibration/gpu/steps.csv
accumulate_launches:
  value: 0.5
  range: [0.2, 1.2]
  unit: launches
  meaning: AccumulateGrad, when it takes over a gradient
  source: calibration/gpu/steps.csv
forward_start_launches:
  value: 30
  range: [6, 150]
  unit: launches
  meaning: the loop's own Python, and a forward pass's first operators, whose code has left the CPU's caches
  source: calibration/gpu/steps.csv
backward_start_launches:
  value: 100
  range: [25, 400]
  unit: launches
  meaning: handing backward to autograd's thread, and waking the caller afterwards
  source: calibration/gpu/steps.csv
optimizer_step_launches:
  value: 40
  range: [10, 160]
  unit: launches
  meaning: an optimizer's step and zero_grad, apart from their work on each tensor
  source: calibration/gpu/steps.csv
sgd_launches:
  value: 1
  range: [0.3, 3]
  unit: launches
  meaning: per tensor, SGD with momentum through foreach kernels
  source: calibration/gpu/steps.csv
adam_launches:
  value: 2
  range: [0.7, 6]
  unit: launches
  meaning: per tensor, Adam through foreach kernels
  source: calibration/gpu/steps.csv
fused_adam_launches:
  value: 1
  range: [0.3, 3]
  unit: launches
  meaning: per tensor, a fused optimizer
  source: calibration/gpu/steps.csv
adam_8bit_launches:
  value: 10
  unit: launches
  meaning: per tensor, bitsandbytes' optimizer
  source: a judgement from its Python, which steps one tensor at a time
clip_launches:
  value: 1
  range: [0.3, 3]
  unit: launches
  meaning: per tensor, clip_grad_norm_
  source: calibration/gpu/steps.csv
scaler_step_launches:
  value: 30
  range: [8, 120]
  unit: launches
  meaning: GradScaler's step and update, apart from their work on each tensor
  source: calibration/gpu/steps.csv
scaler_launches:
  value: 0.3
  range: [0.08, 1.2]
  unit: launches
  meaning: per tensor, GradScaler's unscaling
  source: calibration/gpu/steps.csv
search_launches:
  value: 5000
  range: [1200, 20000]
  unit: launches
  meaning: cudnn.benchmark's search for one convolution's kernel
  source: calibration/gpu/replicas.csv; the prior is about 50 ms on an L4 (pytorch/pytorch issue 191744)
binding_launches:
  value: 0.3
  unit: launches
  meaning: the part of an operator's call that holds the GIL
  source: a judgement; the runs cannot tell it from a hand-off
yearly_slowdown:
  value: 0.05
  range: [0.01, 0.25]
  unit: per year
  meaning: 'log of host time, per year that the GPU predates 2022 (up to 8): older GPUs sit in older hosts'
  source: a judgement
old_torch_factor:
  value: 0.8
  range: [0.4, 1.6]
  unit: factor
  meaning: before PyTorch 2.0, the host time of every operator against today's
  source: a judgement; the dispatcher has gained layers since
old_convolution_launches:
  value: 4
  range: [0.8, 20]
  unit: launches
  meaning: before PyTorch 2.0, what a convolution adds, as cuDNN's v7 API sets up descriptors in every call
  source: a judgement
looped_optimizer_launches:
  value: 1
  range: [0.4, 2.5]
  unit: launches
  meaning: before PyTorch 2.0, per tensor and operator of an optimizer, which was a Python loop
  source: a judgement
python_function_launches:
  value: 6
  range: [1.5, 24]
  unit: launches
  meaning: an operator of bitsandbytes or Liger before PyTorch 2.4, which Python calls without the dispatcher
  source: a judgement
megatron_host_factor:
  value: 1.2
  range: [0.5, 4]
  unit: factor
  meaning: host time of Megatron's forward, whose every layer is a long Python function, over that of its operators
  source: a judgement
megatron_backward_share:
  value: 0.8
  range: [0.3, 1]
  unit: share
  meaning: of that factor, for its backward
  source: a judgement
core_host_factor:
  value: 1.3
  range: [0.7, 2.6]
  unit: factor
  meaning: 'from PyTorch 2.1 on: what Megatron Core and Transformer Engine put on top of both'
  source: a judgement
trainer_tensor_launches:
  value: 3
  unit: launches
  meaning: Trainer's own Python, per parameter tensor and micro-batch, while the GPU is idle
  source: a judgement with calibration/gpu/trainers.csv in view; a fit to published runs would absorb other costs of their scripts
