# torchtitan up to 0.3, with a TOML file and flags.
label: torchtitan 0.2
marks: model\.flavor=|training\.(local_batch_size|batch_size|seq_len)=|job\.config_file=|activation_checkpoint\.mode=
extends: [torchtitan]
aliases:
  training.dtype: precision.dtype
  training.mixed_precision_param: precision.param_dtype
  training.mixed_precision_reduce: precision.reduce_dtype
  training.enable_cpu_offload: parallelism.fsdp_enable_cpu_offloading
synonyms:
  experimental.: parallelism.
  training.batch_size: training.local_batch_size
  training.compile: compile.enable
  training.tensor_parallel_degree: parallelism.tensor_parallel_degree
  training.data_parallel_: parallelism.data_parallel_
  float8.enable_float8_linear: float8
defaults:
  training.num_tokens_per_microbatch_per_dp_rank: null
  activation_remat: null
  training.local_batch_size: 8
  training.seq_len: 2048
  activation_checkpoint.mode: selective
  activation_checkpoint.selective_ac_option: 2
  parallelism.pipeline_parallel_microbatch_size: 1
  parallelism.expert_parallel_comm_backend: standard
  parallelism.context_parallel_load_balancer: headtail
rows:
  - -> torch_version=2.10 fused_loss=no
  - model.name=yes model.flavor=yes -> model={model.name}-{model.flavor}
  - model.name=llama3 model.flavor=405B -> model=llama-3.1-405b
  - model.name=llama3 model.flavor=[13]B -> model=llama-3.2-{model.flavor}
  - model.name=deepseek_v3 model.flavor=671B -> model=deepseek-v3
  - model.name=llama4 model.flavor=17bx16e.* -> model=llama-4-scout
  - model.name=llama4 model.flavor=17bx128e.* -> model=llama-4-maverick
  - training.seq_len=* <-> seq_len=*
  - training.local_batch_size=* <-> batch_per_gpu=* if pp=no|1
  - training.local_batch_size=* <-> local_batch=* if pp!=no|1
  - parallelism.pipeline_parallel_microbatch_size=* <-> batch_per_gpu=* if pp!=no|1
  - training.global_batch_size=* <-> global_batch=*
  - activation_checkpoint.mode=none <-> recompute=none
  - activation_checkpoint.mode=selective <-> recompute=selective
  - activation_checkpoint.mode=full <-> recompute=full
  - compile.enable=yes compile.components=|.*model.* <-> compile=yes
  - parallelism.expert_parallel_comm_backend=standard <-> dispatcher=alltoall if ep!=no|1
  - parallelism.expert_parallel_comm_backend=deepep <-> dispatcher=deepep if ep!=no|1
  - parallelism.expert_tensor_parallel_degree=* <-> etp=* if ep!=no|1
  - debug.moe_force_load_balance=yes -> expert_imbalance=1 if ep!=no|1
  - model.converters=quantize.linear.float8|.*float8.* <-> precision=fp8
  - float8=yes -> precision=fp8
  - parallelism.enable_async_tensor_parallel=yes <-> tp_overlap=yes if tp!=no|1
  - optimizer.implementation=foreach|for-loop <-> optimizer=adam
assumes:
  - activation_checkpoint.selective_ac_option=op if recompute=selective
harmless: optimizer\.(name=Adam|implementation=fused)|compile\.(components=.*model|backend=inductor)|(quantize|float8)\..*filter_fqns|checkpoint\.
fixed: [fused_loss]
writes: "parallelism\\.(?!num_pp|enable_sequence|fsdp_defer)|training\\.(local|global|seq)|activation_checkpoint\\.|compile\\.|precision\\.|optimizer\\.|model\\.conv"
command: torchrun {torchrun} -m torchtitan.train --job.config-file "$CONFIG_FILE" {torchtitan-toml}
switches: true
