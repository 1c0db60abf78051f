label: LLaMA-Factory
marks: finetuning_type=|cutoff_len=|lora_target=|template=|stage=(pt|sft|rm|ppo|dpo|kto)$
extends: [trainer]
aliases:
  cutoff_len: max_length
  lora_rank: lora_r
  enable_liger_kernel: use_liger_kernel
synonyms: {neat_packing: packing}
defaults:
  finetuning_type: lora
  lora_target: all
  max_length: 2048
  disable_gradient_checkpointing: false
choices: {finetuning_type: [lora, full, freeze, oft], stage: [pt, sft, rm, ppo, dpo, kto, orpo]}
rows:
  - stage=sft|pt -> objective=lm
  - stage=dpo pref_loss!=orpo|simpo <-> objective=dpo
  - finetuning_type=full <-> tuning=full
  - finetuning_type=lora quantization_bit=null|no <-> tuning=lora
  - finetuning_type=lora quantization_bit=yes -> tuning=lora
  - finetuning_type=lora quantization_bit=4 <-> tuning=qlora
  - lora_r=* <-> lora_rank=* if tuning=lora|qlora
  - lora_dropout=* <-> lora_dropout=* if tuning=lora|qlora
  - lora_target=* <-> lora_targets=* if tuning=lora|qlora
  - bf16=yes -> precision=bf16 if tuning=lora # the frozen weights are loaded in the type that it computes in
  - pure_bf16=yes <-> precision=bf16
  - fp8=yes <-> precision=fp8
  - disable_gradient_checkpointing=no <-> recompute=full
  - disable_gradient_checkpointing=yes <-> recompute=none
  - use_unsloth_gc=yes <-> offloads_activations=yes
  - flash_attn=disabled <-> attention=unfused
  - flash_attn=sdpa|fa\d -> attention=flash
  - use_muon=yes <-> optimizer=muon
assumes:
  - double_quantization=|yes if tuning=qlora
  - quantization_bit=4|no pref_loss!=orpo|simpo
notes:
  use_reentrant_gc=|yes if recompute=full torch_version!=1.*|2\.\d: >-
    With use_reentrant_gc, which is on by default, each block's last matmul is recomputed too. That is not modelled.
refuses:
  stage=ppo: generates samples as it trains, which takes most of the time and is not modelled.
harmless: "max_samples|plot_loss|pref_(beta|ftx|loss)|quantization_(method=(bnb|bitsandbytes)|type)|double_quant|mask_history|train_on|\
  (image|video)_max|freeze_(vision|multi)|enable_thinking|mix_strategy|interleave|buffer_size|rope_scaling|ray_"
writes: "per_device_train|gradient_accumulation_steps|bf16$|fp16$|fp8$|dataloader_|tf32|optim$|max_grad_norm|torch_compile|use_liger|fsdp$|ddp_|\
  fsdp_config\\.(?!sharding)|accelerator_config|max_length|stage|finetuning_type|quantization_bit|lora_(r|target|dropout)$|pure_bf16|disable_gradient|\
  use_(unsloth_gc|muon)|flash_attn"
