# TRL's SFTConfig, DPOConfig and ModelConfig.
label: TRL
marks: "(use_peft|packing|packing_strategy|padding_free|dataset_text_field|dataset_num_proc|loss_type|max_length|beta|\
  dataset_(train|test)_split|max_prompt_length|assistant_only_loss|completion_only_loss|num_generations)=|\
  yaml:dataset(_name|_mix\\w+|s)=|command=.*\\btrl\\b"
extends: [trainer]
defaults:
  bf16: true
  dtype: float32
  gradient_checkpointing: true
  max_length: 1024
  lora_r: 16
  lora_dropout: 0.05
rows:
  - -> framework=trl if framework=transformers
  - command=.*(\b|_)dpo(\b|_).* -> objective=dpo
  - beta=0.1|yes <-> objective=dpo
  - max_prompt_length=yes -> objective=dpo
  - loss_type=(sigmoid|hinge|ipo|robust|.*_pair|.*_hard|aot|apo_|discopop).* -> objective=dpo
  # The releases beside torch 2.10 and later never hold the logits, whatever the loss is called.
  - -> fused_loss=yes if torch_version!=1.*|2\.\d
  - loss_type=chunked_nll -> fused_loss=yes
assumes:
  - use_bnb_nested_quant=yes if tuning=qlora
adds:
  - packing=yes if objective!=dpo
refuses:
  command=.*(\b|_)(grpo|ppo|rloo|online_dpo)(\b|_).*: generates samples as it trains, which takes most of the time and is not modelled.
harmless: loss_type=(nll|dft)|eos_token|disable_dropout|f_divergence_type=reverse_kl|ref_model_(mixup|sync)|discopop_tau|loss_weights
writes: "per_device_train|gradient_accumulation_steps|bf16$|fp16$|tf32|optim$|max_grad_norm|activation_offloading|gradient_checkpointing|torch_compile|use_liger|\
  liger_kernel_config|fsdp$|fsdp_config\\.(?!sharding)|ddp_|accelerator_config|model_name|max_length|dtype|attn_impl|use_peft|\
  lora_|use_bnb_nested|load_in_4bit|dataloader_|packing|beta"
command: accelerate launch {accelerate} train.py {trl}
