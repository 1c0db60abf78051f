label: axolotl
marks: base_model=|sequence_len=|sample_packing=
extends: [trainer]
aliases:
  base_model: model_name_or_path
  sequence_len: max_length
  sample_packing: packing
  micro_batch_size: per_device_train_batch_size
  num_epochs: num_train_epochs
  optimizer: optim
  fsdp_version: fsdp_config.version
  fsdp_config.offload_params: fsdp_config.cpu_offload
  tensor_parallel_size: parallelism_config.tp_size
  context_parallel_size: parallelism_config.cp_size
  dp_shard_size: parallelism_config.dp_shard_size
  dp_replicate_size: parallelism_config.dp_replicate_size
synonyms: {liger_swiglu: liger_glu_activation, sequence_parallel_degree: parallelism_config.cp_size, bfloat16: bf16, float16: fp16}
defaults: {per_device_train_batch_size: 1, num_train_epochs: 1, max_length: 512, bf16: true}
choices: {adapter: [lora, qlora]}
rows:
  - batch_size=* -> local_batch=* rounds=1 if accumulation=no # one GPU's share of a step
  - bf16=yes fp16=no <-> precision=bf16 # it loads the model in the type that it computes in
  - fp8=yes <-> precision=fp8
  - adapter=null|no <-> tuning=full
  - adapter=lora load_in_4bit=no <-> tuning=lora
  - adapter=qlora load_in_4bit=yes <-> tuning=qlora
  - adapter=qlora -> tuning=qlora
  - adapter=lora load_in_4bit=yes -> tuning=qlora
  - lora_r=* <-> lora_rank=* if tuning=lora|qlora
  - lora_dropout=* <-> lora_dropout=* if tuning=lora|qlora
  - lora_target_modules=* <-> lora_targets=* if tuning=lora|qlora
  - lora_target_linear=yes <-> lora_targets=all if tuning=lora|qlora
  - rl=dpo|ipo <-> objective=dpo
  - gradient_checkpointing=offload.*|unsloth -> offloads_activations=yes
  - eager_attention=yes -> attention=unfused
  - liger_rms_norm=yes -> kernels=fused
  - liger_rms_norm=yes liger_rope=yes liger_glu_activation=yes <-> kernels=fused
  - liger_fused_linear_cross_entropy=no chunked_cross_entropy=no cut_cross_entropy=no <-> fused_loss=no
  - chunked_cross_entropy=yes <-> fused_loss=yes
  - liger_fused_linear_cross_entropy=yes -> fused_loss=yes
  - cut_cross_entropy=yes -> fused_loss=yes
  - plugins=.*CutCrossEntropy.* -> fused_loss=yes
  - plugins=(\S*(Liger|CutCrossEntropy)\S*\s?)+ -> framework=transformers if framework=no
  - fsdp=null|no fsdp_config=null|no <-> strategy=ddp if strategy=ddp framework!=deepspeed
  - fsdp_config=yes <-> strategy=fsdp|zero2 if framework!=deepspeed
adds:
  - plugins=axolotl.integrations.liger.LigerPlugin if kernels=fused
notes:
  lora_mlp_kernel= lora_qkv_kernel= rl=no if tuning=lora|qlora: >-
    axolotl turns on its own LoRA kernels where it can. They are not modelled, so the step may be faster and smaller.
refuses:
  rl=grpo|gdpo|ppo: generates samples as it trains, which takes most of the time and is not modelled.
harmless: "(flash|sdp|flex|xformers)_attention|model_type|base_model_config|strict|train_on|roles|lora_model|is_\\w+_derived|\
  liger_layer_norm|sample_packing_|default_system|cosine_|gc_steps|eot_|field_|processor_type|skip_prepare|auto_resume|\
  group_by_length|lora_fan|excess_length|flex_attn_compile|experimental_skip"
writes: "per_device_train|gradient_accumulation_steps|bf16$|fp16$|fp8$|tf32|optim$|max_grad_norm|activation_offloading|gradient_checkpointing$|\
  torch_compile$|fsdp_config($|\\.(?!sharding))|parallelism_config\\.|max_length|adapter|load_in_4bit|lora_|rl$|liger_(?!kernel)|plugins|chunked_|dataloader_"
