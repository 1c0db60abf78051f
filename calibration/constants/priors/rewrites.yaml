# Compilation, adapters, 4-bit weights and fp8. Written by hand, and not fitted.
# Host costs count in nn.Module calls (see host.yaml), so that they follow the host's speed.
replay_module_calls:
  value: 25
  unit: module calls
  meaning: what replaying a CUDA graph adds to entering a compiled region; checking its static inputs, copying the others, and the launch
  source: a judgement
saved_tensor_module_calls:
  value: 7
  unit: module calls
  meaning: one pass through a checkpoint's hooks, for the tensors that an operator saves
  source: calibration/gpu/steps.csv, from Llama-8B at 128 tokens with and without recomputation
fused_reduction_share:
  value: 0.8
  unit: share
  meaning: the bandwidth of a generated kernel that holds a reduction, against a plain element-wise one
  source: a judgement
random_number_flops:
  value: 120
  unit: FLOPs
  meaning: one random number in a generated kernel, as fp32 arithmetic that would take as long
  source: Triton's tl.rand runs ten Philox rounds of six integer instructions and keeps one of its four results
adapter_module_calls:
  value: 1
  unit: module calls
  meaning: the Python, views and transposes around each of an adapter's matmuls
  source: PEFT's lora.Linear calls four more modules, which with their views are spread over an adapter's six matmuls
fp8_operators:
  value: 12
  unit: operators
  meaning: what eager torchao runs to scale and cast one operand
  source: torchao 0.18.0 with Float8LinearConfig(emulate=True) on a CPU adds 24 operators to a matmul
fp8_module_calls:
  value: 5
  unit: module calls
  meaning: the Python around each half of those operators, which are separate calls on a tensor subclass
  source: a judgement
