# accelerate's file, and the flags of `accelerate launch`.
label: accelerate
marks: compute_environment=|distributed_type=|num_processes=|command=.*\baccelerate launch
launches: true
serves: trainer
extends: [torchrun, deepspeed]
flags:
  multi_gpu: distributed_type=MULTI_GPU
  use_fsdp: distributed_type=FSDP
  use_deepspeed: distributed_type=DEEPSPEED
  use_parallelism_config: parallelism_config=yes
  fsdp_version: fsdp_config.version
  fsdp_offload_params: fsdp_config.cpu_offload
  fsdp_sharding_strategy: fsdp_config.sharding_strategy
  fsdp_reshard_after_forward: fsdp_config.reshard_after_forward
  fsdp_auto_wrap_policy: fsdp_config.auto_wrap_policy
  fsdp_backward_prefetch: fsdp_config.backward_prefetch
  fsdp_forward_prefetch: fsdp_config.forward_prefetch
  fsdp_activation_checkpointing: fsdp_config.activation_checkpointing
  zero_stage: zero_optimization.stage
  offload_optimizer_device: zero_optimization.offload_optimizer.device
  offload_param_device: zero_optimization.offload_param.device
  parallelism_config_: parallelism_config.
aliases:
  fsdp_config.fsdp_offload_params: fsdp_config.cpu_offload
  fsdp_config.fsdp_: fsdp_config.
  deepspeed_config.zero_stage: zero_optimization.stage
  deepspeed_config.offload_optimizer_device: zero_optimization.offload_optimizer.device
  deepspeed_config.offload_param_device: zero_optimization.offload_param.device
  parallelism_config.parallelism_config_: parallelism_config.
synonyms:
  fsdp_config.offload_params: fsdp_config.cpu_offload
  fsdp_config.backward_prefetch_policy: fsdp_config.backward_prefetch
  deepspeed_config.gradient_clipping: max_grad_norm
  deepspeed_config.: ""
  dynamo_config.: ""
choices:
  mixed_precision: ["no", fp16, bf16, fp8]
  distributed_type: ["no", multi_gpu, fsdp, deepspeed, megatron_lm, multi_cpu, multi_npu, multi_xpu, xla]
rows:
  - num_processes=* <-> gpus=*
  - num_machines=* <-> nodes=*
  - mixed_precision=no -> precision=fp32 if precision=no
  - mixed_precision=bf16 -> precision=bf16-mixed
  - mixed_precision=fp16 -> precision=amp
  - distributed_type=NO -> strategy=ddp
  - distributed_type=MULTI_GPU <-> strategy=ddp if gpus!=1 framework!=deepspeed
  - distributed_type=FSDP <-> strategy=fsdp|zero2 if framework!=deepspeed
  - distributed_type=DEEPSPEED <-> framework=deepspeed
  - distributed_type=DEEPSPEED -> strategy=zero2
  - parallelism_config.tp_size=* <-> tp=* if tp!=1
  - parallelism_config.cp_size=* <-> cp=* if cp!=1
  - parallelism_config.tp_size=null|no <-> tp=1
  - parallelism_config.cp_size=null|no <-> cp=1
  - dynamo_backend=inductor -> compile=yes
  - dynamo_backend=inductor dynamo_mode=reduce-overhead|max-autotune -> compile=cuda-graphs
last_rows:
  - mixed_precision=fp8 <-> precision=fp8
  - parallelism_config.dp_shard_size=* <-> shards=* if strategy=fsdp|zero2 framework!=deepspeed sharding!=full
  - parallelism_config.dp_replicate_size=* <-> copies=* if strategy=fsdp|zero2 framework!=deepspeed copies!=1
  - -> sharding=hybrid if copies!=no|1 shards!=1
  - fsdp_config.sharding_strategy=FULL_SHARD|1 <-> strategy=fsdp if strategy=fsdp
  - fsdp_config.sharding_strategy=SHARD_GRAD_OP|2|_?HYBRID_SHARD_ZERO2|5 -> strategy=zero2 if strategy=fsdp
  - fsdp_config.reshard_after_forward=no|SHARD_GRAD_OP|_?HYBRID_SHARD_ZERO2 <-> strategy=zero2 if strategy=fsdp|zero2 framework!=deepspeed
  - fsdp_config.reshard_after_forward=yes fsdp_config.reshard_after_forward!=.*(GRAD_OP|ZERO2) <-> strategy=fsdp if strategy=fsdp
  - fsdp_config.sharding_strategy=_?HYBRID.*|4|5 -> sharding=hybrid if strategy=fsdp|zero2
  - fsdp_config.reshard_after_forward=_?HYBRID.* -> sharding=hybrid if strategy=fsdp|zero2
  - fsdp_config.sharding_strategy=NO_SHARD|3 -> strategy=ddp if strategy=fsdp
  - fsdp_config.cpu_offload=no <-> offload=none|activations if strategy=fsdp|zero2 framework!=deepspeed offload=no
  - fsdp_config.cpu_offload=yes <-> offload=all|all\+activations if strategy=fsdp
  - fsdp_config.backward_prefetch=BACKWARD_PRE -> prefetch=backward if strategy=fsdp|zero2 framework!=deepspeed
  - fsdp_config.backward_prefetch=NO_PREFETCH -> prefetch=none if strategy=fsdp|zero2 framework!=deepspeed
  - fsdp_config.forward_prefetch=yes -> prefetch=both if strategy=fsdp|zero2 framework!=deepspeed
  - fsdp_config.activation_checkpointing=no <-> recompute=none if recompute=no
  - fsdp_config.activation_checkpointing=yes -> recompute=full if strategy=fsdp|zero2
assumes:
  - fsdp_config.auto_wrap_policy!=NO_WRAP|SIZE_BASED_WRAP if strategy=fsdp|zero2
  - fsdp_config.cpu_offload=no if strategy=zero2 framework!=deepspeed
  - fsdp_config.limit_all_gathers=|yes if strategy=fsdp
adds:
  # The libraries beside torch 2.9 and earlier are modelled with FSDP1, and later ones with FSDP2.
  - fsdp_config.version=1 if strategy=fsdp sharding!=hybrid framework!=deepspeed torch_version=1.*|2\.\d
  - fsdp_config.version=2|1 if strategy=zero2 framework!=deepspeed torch_version=1.*|2\.\d
  - fsdp_config.version=2|1 if sharding=hybrid framework!=deepspeed torch_version=1.*|2\.\d
  - fsdp_config.version=2 if strategy=fsdp|zero2 framework!=deepspeed torch_version!=1.*|2\.\d
  - fsdp_config.auto_wrap_policy=TRANSFORMER_BASED_WRAP if strategy=fsdp|zero2 framework!=deepspeed
  - zero_optimization.stage=2 if framework=deepspeed strategy=zero2
  - parallelism_config=yes if sharding=hybrid strategy=fsdp|zero2
  - machine_rank=$NODE_RANK main_process_ip=$MASTER_ADDR main_process_port=29500 if nodes!=1|no
notes:
  distributed_type=FSDP fsdp_config.version=no if torch_version!=1.*|2\.\d: >-
    Without fsdp_version, accelerate runs FSDP1, and FSDP2 is modelled. Set fsdp_version to 2, or give --torch-version 2.9.
harmless: "compute_environment|downcast|gpu_ids|main_|same_network|tpu_|enable_cpu_aff|num_cpu_threads|zero3_|deepspeed_(multi|host)|\
  dynamo_(use|mode=default)|fp8_(config.)?(amax|margin|interval|use_auto|(fp8_)?format|backend=TE)|parallelism_config(=yes|\\.(cp_(backend|comm_strategy=allgather)|sp_(size=1$|[^s]|seq)|\\w+=1$))|accelerator_config=|fsdp_config=yes|\
  fsdp_(config\\.)?(cpu_ram|state_dict|final_state|sync_module|use_orig|limit_all|transformer_layer|offload_pin|cpu_offload_pin)"
writes: "num_(processes|machines)|distributed_type|mixed_precision|machine_rank|main_process|parallelism_config|\
  fsdp_config\\.(?!sharding)|zero_optimization\\.(stage|offload)"
