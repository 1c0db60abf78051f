# TRL's SFTConfig, DPOConfig and ModelConfig.
label: TRL
marks: "(use_peft|packing|packing_strategy|padding_free|dataset_text_field|dataset_num_proc|loss_type|max_length|beta|\
  dataset_(train|test)_split|max_prompt_length|assistant_only_loss|completion_only_loss|num_generations)=|\
  yaml:dataset(_name|_mix\\w+|s)=|command=.*\\btrl\\b"
extends: [trainer]
defaults:
  bf16: true
  dtype: float32
  activation_checkpointing: true
  max_length: 1024
  loss_type: chunked_nll
  lora_r: 16
  lora_dropout: 0.05
rows:
  - -> framework=trl if framework=transformers
  - command=.*(\b|_)dpo(\b|_).* -> objective=dpo
  - beta=0.1|yes <-> objective=dpo
  - max_prompt_length=yes -> objective=dpo
  - loss_type=(sigmoid|hinge|ipo|robust|.*_pair|.*_hard|aot|apo_|discopop).* -> objective=dpo
  - loss_type=chunked_nll <-> fused_loss=yes if kernels=eager objective!=dpo
  - loss_type=nll|dft <-> fused_loss=no if kernels=eager objective!=dpo
  - -> fused_loss=yes if kernels=eager objective=dpo
adds:
  - packing=yes if objective!=dpo
refuses:
  command=.*(\b|_)(grpo|ppo|rloo|online_dpo)(\b|_).*: generates samples as it trains, which takes most of the time and is not modelled.
harmless: eos_token|disable_dropout|f_divergence_type=reverse_kl|ref_model_|discopop_tau|loss_weights
writes: "per_device_train|gradient_accumulation_steps|bf16$|fp16$|tf32|optim$|max_grad_norm|activation_|torch_compile|use_liger|\
  liger_kernel_config|fsdp$|fsdp_config\\.(?!sharding)|ddp_|accelerator_config|model_name|max_length|dtype|attn_impl|use_peft|\
  lora_|load_in_4bit|loss_type|packing|beta"
command: accelerate launch {accelerate} train.py {trl}
