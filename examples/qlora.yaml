# An axolotl configuration: QLoRA on an 8B model.
base_model: meta-llama/Llama-3.1-8B-Instruct
datasets:
  - path: data/tickets.jsonl
    type: chat_template
output_dir: out/tickets

adapter: qlora
load_in_4bit: true
lora_r: 32
lora_alpha: 32
lora_target_linear: true

sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
optimizer: adamw_torch_fused
learning_rate: 1e-4
bf16: true
gradient_checkpointing: false
