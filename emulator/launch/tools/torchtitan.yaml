# torchtitan 0.4 and later, whose configuration is a recipe in Python.
label: torchtitan
marks: training\.num_tokens|activation_remat=|parallelism\.\w+_degree=
extends: [torchrun]
defaults:
  parallelism.fsdp_reshard_after_forward: default
  parallelism.data_parallel_replicate_degree: 1
  parallelism.enable_sequence_parallel: true
  parallelism.fsdp_defer_gradient_reduction: false
  training.num_tokens_per_microbatch_per_dp_rank: 16384
  activation_remat: DefaultActivationRematConfig()
  precision.param_dtype: bfloat16
rows:
  - -> framework=torchtitan strategy=fsdp
  - hf_assets_path=* hf_assets_path!=.*tests.* -> model=*
  - model.seq_len=* -> seq_len=*
  - parallelism.tensor_parallel_degree=* <-> tp=*
  - parallelism.pipeline_parallel_degree=* <-> pp=*
  - parallelism.context_parallel_degree=* <-> cp=*
  - parallelism.expert_parallel_degree=* <-> ep=*
  - parallelism.expert_tensor_parallel_degree=* -> etp=* if ep!=no|1
  - -> dispatcher=alltoall if ep!=no|1
  - asynctensorparalleltransform=yes -> tp_overlap=yes if tp!=no|1
  - parallelism.data_parallel_shard_degree=* <-> shards=*
  - parallelism.data_parallel_replicate_degree=* <-> copies=*
  - -> sharding=hybrid if copies!=no|1 shards!=1
  - -> strategy=ddp if copies!=no|1 shards=1
  - parallelism.fsdp_reshard_after_forward=default|always <-> strategy=fsdp if strategy=fsdp
  - parallelism.fsdp_reshard_after_forward=never <-> strategy=zero2 if strategy!=ddp
  - parallelism.fsdp_enable_cpu_offloading=yes <-> offload=all
  - parallelism.fsdp_defer_gradient_reduction=no <-> sync_each_batch=yes if strategy=fsdp|zero2
  - parallelism.fsdp_defer_gradient_reduction=yes <-> sync_each_batch=no if strategy=fsdp|zero2
  - parallelism.enable_sequence_parallel=* <-> sequence_parallel=* if tp!=no|1
  - parallelism.num_pp_microbatches=* <-> pipeline_batches=* if pp!=no|1
  - parallelism.pipeline_parallel_schedule=1F1B <-> pp_schedule=1f1b if pp!=no|1
  - parallelism.pipeline_parallel_schedule=GPipe <-> pp_schedule=gpipe if pp!=no|1
  - parallelism.pipeline_parallel_schedule=Interleaved1F1B <-> pp_schedule=interleaved if pp!=no|1
  - parallelism.pipeline_parallel_schedule=InterleavedZeroBubble|ZBVZeroBubble <-> pp_schedule=zero-bubble if pp!=no|1
  - parallelism.pipeline_parallel_schedule=DualPipeV <-> pp_schedule=dualpipe-v if pp!=no|1
  - parallelism.pipeline_parallel_layers_per_stage=* <-> slots_per_stage=* if pp!=no|1 pp_schedule!=no|1f1b|gpipe virtual_stages!=2
  - -> virtual_stages=2 if pp_schedule=interleaved|zero-bubble slots_per_stage=no
  - training.num_tokens_per_microbatch_per_dp_rank=* <-> micro_tokens=*
  - training.num_tokens_per_train_step=* <-> step_tokens=*
  - training.steps=* -> steps=*
  - activation_remat=null|no <-> recompute=none
  - activation_remat=DefaultActivationRematConfig()|Default.* <-> recompute=selective
  - activation_remat=FullActivationRematConfig()|Full.* <-> recompute=full
  - precision.param_dtype=bfloat16 <-> precision=bf16-mixed
  - precision.param_dtype=float32 <-> precision=fp32
  - precision.dtype=bfloat16 <-> precision=bf16
  - loss=CrossEntropyLoss.Config(global_vocab_size=decoder_vocab_size(config.model))|CrossEntropy.* <-> fused_loss=no
  - loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=decoder_vocab_size(config.model)))|Chunked.* <-> fused_loss=yes
last_rows:
  - -> rounds=1 if step_tokens=no global_batch=no
  - -> pipeline_batches=1 if pipeline_batches=no local_batch=no
assumes:
  - precision.reduce_dtype=no|float32
adds:
  - training.disable_accelerator_graphs=yes if ep!=no|1
remarks:
  contextparalleltransform=no training.seq_len=no if cp!=1: >-
    Context parallelism also needs a ContextParallelTransform, and a context_parallel_load_balancer.
notes:
  command=\w+_\w+ training.seq_len=no: >-
    The recipe starts from another one, which is not read. Copy that one's settings into it.
  parallelism.context_parallel_load_balancer=no if cp!=no|1: >-
    Each context rank is taken to have the same work. That needs a context_parallel_load_balancer.
  activation_remat=* if seq_len=no: The length is the model's max_context_length, and ours is assumed. Give yours as --seq-len.
harmless: "(job|memory_estimation|fault_tolerance|garbage_collector|loss)\\b|(comm|model|training|parallelism|precision|optim)=|\
  comm\\.(?!mode|backend)|model\\.(parallelism|print)|training\\.(gc_|max_norm)|optim\\.(optimizer=|.*=\\$\\[AdamW\\.[^,]*(, \\w+=[^,]*)*$|max_norm)|\
  contextparalleltransform|parallelism\\.context_parallel_load"
writes: parallelism\.|training\.|activation_remat|precision\.|loss$
