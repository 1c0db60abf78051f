model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
model_revision: main
torch_dtype: bfloat16
attn_implementation: flash_attention_2
use_peft: true
lora_r: 64
lora_alpha: 16
lora_dropout: 0.0
lora_target_modules: [q_proj, v_proj, lm_head]
dataset_name: trl-lib/Capybara
dataset_num_proc: 12
do_eval: false
eval_strategy: 'no'
gradient_accumulation_steps: 4
gradient_checkpointing_kwargs:
  use_reentrant: false
learning_rate: 4.0e-05
lr_scheduler_kwargs:
  min_lr_rate: 0.1
max_length: 4096
max_steps: -1
num_train_epochs: 2
output_dir: data/sft
per_device_eval_batch_size: 16
per_device_train_batch_size: 2
push_to_hub: true
report_to:
- wandb
