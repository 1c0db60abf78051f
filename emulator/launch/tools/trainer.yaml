# TrainingArguments, as flags, YAML or JSON, and the names that training scripts commonly add to them.
label: Hugging Face's Trainer
marks: per_device_train_batch_size=|model_name_or_path=|num_train_epochs=|optim=\w+$|gradient_checkpointing=
extends: [accelerate]
synonyms:
  # Only the latest releases take these two. All take the older names, which are written.
  activation_checkpointing: gradient_checkpointing
  activation_checkpointing_kwargs.: gradient_checkpointing_kwargs.
  model_name: model_name_or_path
  model_id: model_name_or_path
  max_seq_length: max_length
  max_seq_len: max_length
  model_max_length: max_length
  block_size: max_length
  torch_dtype: dtype
  model_init_kwargs.torch_: ""
  model_init_kwargs.: ""
  use_lora: use_peft
  use_peft_lora: use_peft
  lora_enable: use_peft
  lora_rank: lora_r
  use_4bit_quantization: load_in_4bit
  use_liger: use_liger_kernel
  max_train_samples: samples
names_files: [fsdp_config, accelerator_config]
defaults:
  per_device_train_batch_size: 8
  num_train_epochs: 3
  optim: adamw_torch_fused
  mixed_precision: false
  gradient_checkpointing: false
  use_liger_kernel: false
  liger_kernel_config.fused_linear_cross_entropy: true
  liger_kernel_config.rms_norm: true
  liger_kernel_config.rope: true
  liger_kernel_config.swiglu: true
  fsdp: false
  lora_r: 8
rows:
  - -> framework=transformers if framework=no
  - model_name_or_path=* <-> model=*
  - max_length=* <-> seq_len=*
  - per_device_train_batch_size=* <-> batch_per_gpu=*
  - gradient_accumulation_steps=* <-> accumulation=*
  - samples=* -> samples=*
  - max_steps=* -> steps=* if samples=no
  - num_train_epochs=* -> epochs=*
  - dataloader_drop_last=yes <-> drop_last=yes
  - dataloader_num_workers=* <-> workers=* if loader_ms_per_sample=yes
  - dataloader_prefetch_factor=* <-> prefetch_factor=* if loader_ms_per_sample=yes workers=yes
  - tf32=yes <-> precision=tf32 if precision=no|fp32|tf32
  - bf16=no fp16=no tf32=no <-> precision=fp32 if precision=no|fp32
  - fp16=yes bf16=no <-> precision=amp
  - bf16=yes fp16=no <-> precision=bf16-mixed
  - fp16=yes -> precision=amp
  - dtype=float32|fp32 <-> precision=bf16-mixed if precision=bf16-mixed
  - dtype=bfloat16|bf16|torch.bfloat16|auto -> precision=bf16 if precision=bf16-mixed|fp32|tf32
  - dtype=bfloat16 bf16=yes <-> precision=bf16
  - dtype=float16|fp16 <-> precision=fp16 if precision=fp16|fp32|tf32
  - optim=adamw_torch_fused|adamw_apex_fused <-> optimizer=fused-adam
  - optim=adamw_torch|adamw_hf|paged_adamw_32bit <-> optimizer=adam
  - optim=adamw_8bit|adamw_bnb_8bit|paged_adamw_8bit|adamw_torch_8bit <-> optimizer=adam-8bit
  - optim=sgd <-> optimizer=sgd
  - optim=muon -> optimizer=muon
  - max_grad_norm=0 <-> clip=no
  - max_grad_norm=yes -> clip=yes
  - gradient_checkpointing=no <-> recompute=none
  - gradient_checkpointing=yes <-> recompute=full
  - torch_compile=yes <-> compile=yes
  - torch_compile_backend=inductor -> compile=yes
  - torch_compile_mode=default|max-autotune-no-cudagraphs -> compile=yes
  - torch_compile_mode=reduce-overhead|max-autotune <-> compile=cuda-graphs
  - use_liger_kernel=no <-> kernels=eager fused_loss=no
  - use_liger_kernel=yes <-> kernels=fused fused_loss=yes
  - use_liger_kernel=yes liger_kernel_config.fused_linear_cross_entropy=no <-> kernels=fused fused_loss=no
  - use_liger_kernel=yes liger_kernel_config.rms_norm=no liger_kernel_config.rope=no liger_kernel_config.swiglu=no <-> kernels=eager fused_loss=yes if framework!=trl
  - attn_implementation=eager <-> attention=unfused
  - attn_implementation=sdpa|.*(flash|flex|xformers).* -> attention=flash
  - use_flash_attn=yes -> attention=flash
  - use_peft=yes <-> tuning=lora
  - use_peft=yes load_in_4bit=yes <-> tuning=qlora
  - lora_r=* <-> lora_rank=* if tuning=lora|qlora
  - lora_dropout=* <-> lora_dropout=* if tuning=lora|qlora
  - lora_target_modules=all-linear <-> lora_targets=all if tuning=lora|qlora
  - lora_target_modules=* <-> lora_targets=* if tuning=lora|qlora
  - fsdp=null|no <-> strategy=ddp if strategy=no|ddp framework!=deepspeed
  - fsdp=yes <-> strategy=fsdp|zero2 if framework!=deepspeed
last_rows:
  - fsdp=.*(shard_grad_op|hybrid_shard_zero2).* -> strategy=zero2
  - fsdp=.*hybrid_shard.* -> sharding=hybrid
  - fsdp=.*no_shard.* -> strategy=ddp
  - fsdp=.*offload.* -> offload=all
  - fsdp=full_shard <-> strategy=fsdp if strategy=fsdp framework!=deepspeed
  - -> accumulation=1 if accumulation=no global_batch=no local_batch=no
  - ddp_find_unused_parameters=no <-> find_unused=no if strategy=ddp
  - ddp_find_unused_parameters=yes <-> find_unused=yes if strategy=ddp
  - ddp_bucket_cap_mb=* <-> bucket_mb=* if strategy=ddp framework!=deepspeed
  - ddp_backend=nccl -> backend=nccl if strategy=ddp
  - ddp_backend=gloo <-> backend=gloo if strategy=ddp
  - accelerator_config.gradient_accumulation_kwargs.sync_each_batch=yes <-> sync_each_batch=yes if strategy=fsdp|zero2 framework!=deepspeed
  - gradient_checkpointing_kwargs.offload=yes -> offloads_activations=yes if recompute=full
  - activation_offloading=yes <-> offloads_activations=yes
  - gradient_checkpointing_kwargs.offload=yes <-> offloads_activations=yes if recompute=full
  - -> offload=optimizer+activations if offloads_activations=yes offload=optimizer
  - -> offload=all+activations if offloads_activations=yes offload=all
  - -> offload=activations if offloads_activations=yes offload=no
  # accelerate's FSDP and DeepSpeed keep fp32 masters of what they train, however the model was loaded.
  - -> precision=bf16-mixed if precision=bf16 tuning=no|full strategy=fsdp|zero1|zero2|zero3
assumes:
  - load_in_4bit=no if tuning=no|full
  - optim!=paged_adamw_32bit
  - dtype!=(torch.)?(b?float16|bf16|fp16) if precision=amp tuning=no|full
  - bnb_4bit_compute_dtype!=(torch.)?(float|fp)32 if tuning=qlora
  - liger_kernel_config.rms_norm=yes liger_kernel_config.rope=yes liger_kernel_config.swiglu=yes if kernels=fused
  - accelerator_config.gradient_accumulation_kwargs.sync_each_batch=no if strategy=ddp
  - ddp_backend=|nccl if strategy!=ddp
  - lora_target_modules!=.*(lm_head|embed).* if tuning=lora|qlora
notes:
  max_length=yes packing=no stage!=pt if given.seq_len=no: >-
    Without packing the length is only a cap, and every sample is taken to reach it. That is right for the peak memory.
    For the time, give your samples' mean length as --seq-len.
  packing=yes if document_len=no: >-
    Attention is taken to span each packed sequence. If it stops where documents end, give --document-len.
  max_length=no if seq_len=no: The files give no sequence length, so ours is assumed. Give yours as --seq-len.
  dtype=no if framework=transformers precision=bf16-mixed tuning=no|full strategy=ddp given.precision=no: >-
    The weights are taken to be fp32. If your script loads them in bf16, add --precision bf16.
remarks:
  use_liger_kernel=yes liger_kernel_config.rms_norm=yes finetuning_type=no if kernels=eager: >-
    Liger also fuses norms and activations. For the loss alone, as predicted, set liger_kernel_config=dict(rms_norm=False, rope=False, swiglu=False).
  use_liger_kernel=yes liger_kernel_config.fused_linear_cross_entropy=yes finetuning_type=no if fused_loss=no: >-
    Liger also fuses the loss. To leave it, as predicted, set liger_kernel_config=dict(fused_linear_cross_entropy=False).
refuses:
  num_generations=yes: generates samples as it trains, which takes most of the time and is not modelled.
harmless: ".*every_n_layers=1$|liger_kernel_config.(rms_norm|rope|swiglu|fused_linear)|average_tokens|remove_unused|skip_memory|include_|label_names|\
  greater_is|ignore_data|restore_|overwrite|ddp_(broadcast|static)|.*sampling_strategy=(random|sequential)|use_rslora|bnb_4bit|\
  (use_)?(bnb_)?nested|use_bnb_nested|lora_(task|bias)|use_cache|accelerator_config\\.(even|use_seed|non_block|dispatch|use_config)|\
  max_(prompt|completion|source|target)_length|packing|use_fast|low_cpu_mem|ray_scope|half_precision_backend|fp16_(opt|backend)|\
  _n_gpu|trackio|train_batch_size|.*_only_loss|truncation|pad_to|padding_free|fsdp_min_num|push_to|streaming|mp_param|lazy_pre"
writes: "per_device_train|gradient_accumulation_steps|bf16$|fp16$|tf32|optim$|max_grad_norm|gradient_checkpointing|torch_compile|\
  use_liger|liger_kernel_config|fsdp$|fsdp_config\\.(?!sharding)|ddp_|accelerator_config|dataloader_"
not_flags: liger_kernel_config
command: accelerate launch {accelerate} train.py {trainer}
