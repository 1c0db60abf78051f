# Named decoders. `config` holds the keys of config.json that decide the cost; the rest are as its type has them.
# `source` is where they were read, as repository@commit:file or as a release and its file.
- name: llama-2-7b
  hub: meta-llama/Llama-2-7b-hf
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/llama2/_component_builders.py
  config: {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 32, head_dim: 128, intermediate_size: 11008, vocab_size: 32000,
    tie_word_embeddings: false}
- name: llama-2-13b
  hub: meta-llama/Llama-2-13b-hf
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/llama2/_component_builders.py
  config: {model_type: llama, num_hidden_layers: 40, hidden_size: 5120, num_attention_heads: 40,
    num_key_value_heads: 40, head_dim: 128, intermediate_size: 13824, vocab_size: 32000,
    tie_word_embeddings: false}
- name: llama-2-70b
  hub: meta-llama/Llama-2-70b-hf
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/llama2/_component_builders.py
  config: {model_type: llama, num_hidden_layers: 80, hidden_size: 8192, num_attention_heads: 64,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 28672, vocab_size: 32000,
    tie_word_embeddings: false}
- name: llama-3.1-8b
  hub: meta-llama/Llama-3.1-8B
  aliases: [llama-3-8b]
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/meta-llama--Meta-Llama-3.1-8B_config.json
  config: &llama-8b {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 14336, vocab_size: 128256,
    tie_word_embeddings: false}
- name: llama-3.1-70b
  hub: meta-llama/Llama-3.1-70B
  aliases: [llama-3-70b]
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/meta-llama--Meta-Llama-3.1-70B_config.json
  config: {model_type: llama, num_hidden_layers: 80, hidden_size: 8192, num_attention_heads: 64,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 28672, vocab_size: 128256,
    tie_word_embeddings: false}
- name: llama-3.1-405b
  hub: meta-llama/Llama-3.1-405B
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/meta-llama--Meta-Llama-3.1-405B_config.json
  config: {model_type: llama, num_hidden_layers: 126, hidden_size: 16384, num_attention_heads: 128,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 53248, vocab_size: 128256,
    tie_word_embeddings: false}
- name: llama-3.2-1b
  hub: meta-llama/Llama-3.2-1B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/llama3_2/_model_builders.py
  config: &llama-1b {model_type: llama, num_hidden_layers: 16, hidden_size: 2048, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 64, intermediate_size: 8192, vocab_size: 128256,
    tie_word_embeddings: true}
- name: llama-3.2-3b
  hub: meta-llama/Llama-3.2-3B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/llama3_2/_model_builders.py
  config: {model_type: llama, num_hidden_layers: 28, hidden_size: 3072, num_attention_heads: 24,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 8192, vocab_size: 128256,
    tie_word_embeddings: true}
- name: mistral-7b
  hub: mistralai/Mistral-7B-v0.1
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/mistral/_component_builders.py
  config: {model_type: mistral, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 14336, vocab_size: 32000,
    tie_word_embeddings: false, sliding_window: 4096}
- name: mistral-7b-v0.2
  hub: mistralai/Mistral-7B-v0.2
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/mistral/_component_builders.py
  config: {model_type: mistral, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 14336, vocab_size: 32000,
    tie_word_embeddings: false, sliding_window: null}
- name: mixtral-8x7b
  hub: mistralai/Mixtral-8x7B-v0.1
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/mistralai--Mixtral-8x7B-v0.1_config.json
  config: {model_type: mixtral, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 14336, vocab_size: 32000,
    tie_word_embeddings: false, num_local_experts: 8, num_experts_per_tok: 2}
- name: mixtral-8x22b
  hub: mistralai/Mixtral-8x22B-v0.1
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/mistralai--Mixtral-8x22B-v0.1_config.json
  config: {model_type: mixtral, num_hidden_layers: 56, hidden_size: 6144, num_attention_heads: 48,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 16384, vocab_size: 32000,
    tie_word_embeddings: false, num_local_experts: 8, num_experts_per_tok: 2}
- name: qwen2.5-0.5b
  hub: Qwen/Qwen2.5-0.5B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/qwen2_5/_model_builders.py
  config: {model_type: qwen2, num_hidden_layers: 24, hidden_size: 896, num_attention_heads: 14,
    num_key_value_heads: 2, head_dim: 64, intermediate_size: 4864, vocab_size: 151936,
    tie_word_embeddings: true}
- name: qwen2.5-1.5b
  hub: Qwen/Qwen2.5-1.5B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/qwen2_5/_model_builders.py
  config: {model_type: qwen2, num_hidden_layers: 28, hidden_size: 1536, num_attention_heads: 12,
    num_key_value_heads: 2, head_dim: 128, intermediate_size: 8960, vocab_size: 151936,
    tie_word_embeddings: true}
- name: qwen2.5-3b
  hub: Qwen/Qwen2.5-3B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/qwen2_5/_model_builders.py
  config: {model_type: qwen2, num_hidden_layers: 36, hidden_size: 2048, num_attention_heads: 16,
    num_key_value_heads: 2, head_dim: 128, intermediate_size: 11008, vocab_size: 151936,
    tie_word_embeddings: true}
- name: qwen2.5-7b
  hub: Qwen/Qwen2.5-7B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/qwen2_5/_model_builders.py
  config: {model_type: qwen2, num_hidden_layers: 28, hidden_size: 3584, num_attention_heads: 28,
    num_key_value_heads: 4, head_dim: 128, intermediate_size: 18944, vocab_size: 152064,
    tie_word_embeddings: false}
- name: qwen2.5-14b
  hub: Qwen/Qwen2.5-14B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/qwen2_5/_model_builders.py
  config: {model_type: qwen2, num_hidden_layers: 48, hidden_size: 5120, num_attention_heads: 40,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 13824, vocab_size: 152064,
    tie_word_embeddings: false}
- name: qwen2.5-32b
  hub: Qwen/Qwen2.5-32B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/qwen2_5/_model_builders.py
  config: {model_type: qwen2, num_hidden_layers: 64, hidden_size: 5120, num_attention_heads: 40,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 27648, vocab_size: 152064,
    tie_word_embeddings: false}
- name: qwen2.5-72b
  hub: Qwen/Qwen2.5-72B
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/qwen2_5/_model_builders.py
  config: {model_type: qwen2, num_hidden_layers: 80, hidden_size: 8192, num_attention_heads: 64,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 29568, vocab_size: 152064,
    tie_word_embeddings: false}
- name: qwen3-0.6b
  hub: Qwen/Qwen3-0.6B
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/Qwen--Qwen3-0.6B_config.json
  config: {model_type: qwen3, num_hidden_layers: 28, hidden_size: 1024, num_attention_heads: 16,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 3072, vocab_size: 151936,
    tie_word_embeddings: true}
- name: qwen3-1.7b
  hub: Qwen/Qwen3-1.7B
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/Qwen--Qwen3-1.7B_config.json
  config: {model_type: qwen3, num_hidden_layers: 28, hidden_size: 2048, num_attention_heads: 16,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 6144, vocab_size: 151936,
    tie_word_embeddings: true}
- name: qwen3-8b
  hub: Qwen/Qwen3-8B
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/Qwen--Qwen3-8B_config.json
  config: {model_type: qwen3, num_hidden_layers: 36, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 12288, vocab_size: 151936,
    tie_word_embeddings: false}
- name: qwen3-32b
  hub: Qwen/Qwen3-32B
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/Qwen--Qwen3-32B_config.json
  config: {model_type: qwen3, num_hidden_layers: 64, hidden_size: 5120, num_attention_heads: 64,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 25600, vocab_size: 151936,
    tie_word_embeddings: false}
- name: qwen3-30b-a3b
  hub: Qwen/Qwen3-30B-A3B
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/Qwen--Qwen3-30B-A3B_config.json
  config: {model_type: qwen3_moe, num_hidden_layers: 48, hidden_size: 2048, num_attention_heads: 32,
    num_key_value_heads: 4, head_dim: 128, intermediate_size: 6144, vocab_size: 151936,
    tie_word_embeddings: false, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768}
- name: qwen3-235b-a22b
  hub: Qwen/Qwen3-235B-A22B
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/Qwen--Qwen3-235B-A22B_config.json
  config: {model_type: qwen3_moe, num_hidden_layers: 94, hidden_size: 4096, num_attention_heads: 64,
    num_key_value_heads: 4, head_dim: 128, intermediate_size: 12288, vocab_size: 151936,
    tie_word_embeddings: false, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 1536}
- name: gemma-7b
  hub: google/gemma-7b
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/gemma/_component_builders.py
  config: {model_type: gemma, num_hidden_layers: 28, hidden_size: 3072, num_attention_heads: 16,
    num_key_value_heads: 16, head_dim: 256, intermediate_size: 24576, vocab_size: 256000,
    tie_word_embeddings: true}
- name: gemma-2-9b
  hub: google/gemma-2-9b
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/gemma2/_component_builders.py
  config: {model_type: gemma2, num_hidden_layers: 42, hidden_size: 3584, num_attention_heads: 16,
    num_key_value_heads: 8, head_dim: 256, intermediate_size: 14336, vocab_size: 256000,
    tie_word_embeddings: true, sliding_window: 4096}
- name: phi-3-mini-4k
  hub: microsoft/Phi-3-mini-4k-instruct
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/phi3/_component_builders.py
  config: {model_type: phi3, num_hidden_layers: 32, hidden_size: 3072, num_attention_heads: 32,
    num_key_value_heads: 32, head_dim: 96, intermediate_size: 8192, vocab_size: 32064,
    tie_word_embeddings: false, sliding_window: 2048}
- name: phi-3-mini-128k
  hub: microsoft/Phi-3-mini-128k-instruct
  source: Lightning-AI/litgpt@26857050:litgpt/config.py pytorch/torchtune@bd2a0fc7:torchtune/models/phi3/_component_builders.py
  config: {model_type: phi3, num_hidden_layers: 32, hidden_size: 3072, num_attention_heads: 32,
    num_key_value_heads: 32, head_dim: 96, intermediate_size: 8192, vocab_size: 32064,
    tie_word_embeddings: false}
- name: gpt3-175b
  source: MooreThreads/SimuMax@4dcaae51:configs/models/gpt3-175b.json calculon-ai/calculon@caa4b11f:models/gpt3-175B.json
  config: {model_type: gpt2, n_layer: 96, n_embd: 12288, n_head: 96, vocab_size: 51200, n_positions: 2048,
    activation_function: gelu}
- name: deepseek-v3
  hub: deepseek-ai/DeepSeek-V3
  source: ai-dynamo/aiconfigurator@095f58a5:aic-core/src/aiconfigurator_core/model_configs/deepseek-ai--DeepSeek-V3_config.json
  config: {model_type: deepseek_v3, num_hidden_layers: 61, hidden_size: 7168, num_attention_heads: 128,
    intermediate_size: 18432, vocab_size: 129280, n_routed_experts: 256, num_experts_per_tok: 8,
    moe_intermediate_size: 2048, n_shared_experts: 1, first_k_dense_replace: 3, q_lora_rank: 1536, kv_lora_rank: 512}
- name: deepseek-r1
  hub: deepseek-ai/DeepSeek-R1
  source: aiconfigurator-core 0.12.0:model_configs/deepseek-ai--DeepSeek-R1_config.json
  config: {model_type: deepseek_v3, hidden_size: 7168, num_attention_heads: 128, num_hidden_layers: 61,
    num_key_value_heads: 128, vocab_size: 129280}
- name: kimi-k2
  hub: moonshotai/Kimi-K2-Instruct
  source: aiconfigurator-core 0.12.0:model_configs/moonshotai--Kimi-K2-Instruct_config.json
  config: {model_type: kimi_k2, first_k_dense_replace: 1, hidden_size: 7168, n_routed_experts: 384,
    num_attention_heads: 64, num_hidden_layers: 61, num_key_value_heads: 64, vocab_size: 163840}
- name: gpt-oss-20b
  hub: openai/gpt-oss-20b
  source: aiconfigurator-core 0.12.0:model_configs/openai--gpt-oss-20b_config.json
  config: {model_type: gpt_oss, hidden_size: 2880, num_attention_heads: 64, num_hidden_layers: 24,
    num_local_experts: 32, vocab_size: 201088}
- name: gpt-oss-120b
  hub: openai/gpt-oss-120b
  source: aiconfigurator-core 0.12.0:model_configs/openai--gpt-oss-120b_config.json
  config: {model_type: gpt_oss, hidden_size: 2880, num_attention_heads: 64, num_hidden_layers: 36,
    vocab_size: 201088}
- name: llama-4-scout
  source: aiconfigurator-core 0.12.0:model_configs/meta-llama--Llama-4-Scout-17B-16E-Instruct_config.json
  config: {model_type: llama4_text, hidden_size: 5120, num_attention_heads: 40, num_hidden_layers: 48,
    vocab_size: 202048}
- name: llama-4-maverick
  source: aiconfigurator-core 0.12.0:model_configs/meta-llama--Llama-4-Maverick-17B-128E-Instruct_config.json
  config: {model_type: llama4_text, hidden_size: 5120, interleave_moe_layer_step: 2, num_attention_heads: 40,
    num_hidden_layers: 48, num_local_experts: 128, use_qk_norm: false, vocab_size: 202048}
- name: qwen3.5-27b
  hub: Qwen/Qwen3.5-27B
  source: aiconfigurator-core 0.12.0:model_configs/Qwen--Qwen3.5-27B_config.json
  config: {model_type: qwen3_5, text_config: {hidden_size: 5120, intermediate_size: 17408,
    linear_num_value_heads: 48, num_attention_heads: 24, num_hidden_layers: 64, vocab_size: 248320},
    vision_config: {out_hidden_size: 5120}}
- name: qwen3.5-35b-a3b
  hub: Qwen/Qwen3.5-35B-A3B
  source: aiconfigurator-core 0.12.0:model_configs/Qwen--Qwen3.5-35B-A3B_config.json
  config: {model_type: qwen3_5_moe, text_config: {hidden_size: 2048, num_attention_heads: 16, num_hidden_layers: 40,
    vocab_size: 248320}, vision_config: {out_hidden_size: 2048}}
- name: qwen3.5-122b-a10b
  hub: Qwen/Qwen3.5-122B-A10B
  source: aiconfigurator-core 0.12.0:model_configs/Qwen--Qwen3.5-122B-A10B_config.json
  config: {model_type: qwen3_5_moe, text_config: {hidden_size: 3072, linear_num_value_heads: 64,
    moe_intermediate_size: 1024, num_attention_heads: 32, num_hidden_layers: 48,
    shared_expert_intermediate_size: 1024, vocab_size: 248320}, vision_config: {out_hidden_size: 3072}}
- name: qwen3.5-397b-a17b
  hub: Qwen/Qwen3.5-397B-A17B
  source: aiconfigurator-core 0.12.0:model_configs/Qwen--Qwen3.5-397B-A17B_config.json
  config: {model_type: qwen3_5_moe, text_config: {hidden_size: 4096, linear_num_value_heads: 64,
    moe_intermediate_size: 1024, num_attention_heads: 32, num_experts: 512, num_experts_per_tok: 10,
    num_hidden_layers: 60, shared_expert_intermediate_size: 1024, vocab_size: 248320},
    vision_config: {out_hidden_size: 4096}}
- name: nemotron-3-nano
  hub: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  source: aiconfigurator-core 0.12.0:model_configs/nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16_config.json
  config: {model_type: nemotron_h, hidden_size: 2688,
    hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME, intermediate_size: 1856,
    mamba_num_heads: 64, moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712,
    n_routed_experts: 128, num_attention_heads: 32, num_experts_per_tok: 6, num_hidden_layers: 52,
    num_key_value_heads: 2, vocab_size: 131072}
- name: nemotron-3-super
  source: aiconfigurator-core 0.12.0:model_configs/nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8_config.json
  config: {model_type: nemotron_h, hidden_size: 4096,
    hybrid_override_pattern: MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME,
    intermediate_size: 2688, moe_intermediate_size: 2688, moe_latent_size: 1024,
    moe_shared_expert_intermediate_size: 5376, n_routed_experts: 512, num_attention_heads: 32,
    num_experts_per_tok: 22, num_hidden_layers: 88, num_key_value_heads: 2, vocab_size: 131072}
- name: llama-3.3-70b
  hub: meta-llama/Llama-3.3-70B-Instruct
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: llama, num_hidden_layers: 80, hidden_size: 8192, num_attention_heads: 64,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 28672, vocab_size: 128256, tie_word_embeddings: false}
- name: qwen3-4b
  hub: Qwen/Qwen3-4B
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: qwen3, num_hidden_layers: 36, hidden_size: 2560, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 9728, vocab_size: 151936, tie_word_embeddings: true}
- name: qwen3-14b
  hub: Qwen/Qwen3-14B
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: qwen3, num_hidden_layers: 40, hidden_size: 5120, num_attention_heads: 40,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 17408, vocab_size: 151936, tie_word_embeddings: false}
- name: mistral-7b-v0.3
  hub: mistralai/Mistral-7B-v0.3
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: mistral, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128, intermediate_size: 14336, vocab_size: 32768, tie_word_embeddings: false,
    sliding_window: null}
- name: phi-4
  hub: microsoft/phi-4
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: phi3, num_hidden_layers: 40, hidden_size: 5120, num_attention_heads: 40,
    num_key_value_heads: 10, head_dim: 128, intermediate_size: 17920, vocab_size: 100352,
    tie_word_embeddings: false}
- name: gemma-2-2b
  hub: google/gemma-2-2b
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: gemma2, num_hidden_layers: 26, hidden_size: 2304, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, intermediate_size: 9216, vocab_size: 256000}
- name: gemma-2-27b
  hub: google/gemma-2-27b
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: gemma2, num_hidden_layers: 46, hidden_size: 4608, num_attention_heads: 32,
    num_key_value_heads: 16, head_dim: 128, intermediate_size: 36864, vocab_size: 256000}
- name: gemma-3-1b
  hub: google/gemma-3-1b-it
  source: litgpt 0.5.13:litgpt/config.py
  config: {model_type: gemma3_text, num_hidden_layers: 26, hidden_size: 1152, num_attention_heads: 4,
    num_key_value_heads: 1, head_dim: 256, intermediate_size: 6912, vocab_size: 262144, sliding_window: 512}
- name: gemma-3-4b
  hub: google/gemma-3-4b-it
  source: litgpt 0.5.13:litgpt/config.py, with transformers' default vocabulary and SigLIP's 400M tower at 896 pixels
  config: {model_type: gemma3, text_config: {num_hidden_layers: 34, hidden_size: 2560, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, intermediate_size: 10240, vocab_size: 262208, sliding_window: 1024},
    vision_config: {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, num_attention_heads: 16,
    image_size: 896, patch_size: 14, vision_use_head: false}}
- name: gemma-3-12b
  hub: google/gemma-3-12b-it
  source: litgpt 0.5.13:litgpt/config.py, with transformers' default vocabulary and SigLIP's 400M tower at 896 pixels
  config: {model_type: gemma3, text_config: {num_hidden_layers: 48, hidden_size: 3840, num_attention_heads: 16,
    num_key_value_heads: 8, head_dim: 256, intermediate_size: 15360, vocab_size: 262208, sliding_window: 1024},
    vision_config: {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, num_attention_heads: 16,
    image_size: 896, patch_size: 14, vision_use_head: false}}
- name: gemma-3-27b
  hub: google/gemma-3-27b-it
  source: litgpt 0.5.13:litgpt/config.py, with transformers' default vocabulary and SigLIP's 400M tower at 896 pixels
  config: {model_type: gemma3, text_config: {num_hidden_layers: 62, hidden_size: 5376, num_attention_heads: 32,
    num_key_value_heads: 16, head_dim: 128, intermediate_size: 21504, vocab_size: 262208, sliding_window: 1024},
    vision_config: {hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, num_attention_heads: 16,
    image_size: 896, patch_size: 14, vision_use_head: false}}
- name: qwen3-next-80b-a3b
  hub: Qwen/Qwen3-Next-80B-A3B-Instruct
  source: transformers 5.27:models/qwen3_next/configuration_qwen3_next.py
  config: {model_type: qwen3_next}
# These have `habits`: they are trained as any other module is, unless the scenario says otherwise.
- name: gpt2
  hub: openai-community/gpt2
  habits: {batch: 8}
  source: transformers 5.27:models/gpt2/configuration_gpt2.py
  config: {model_type: gpt2}
- name: gpt2-medium
  hub: openai-community/gpt2-medium
  habits: {batch: 4}
  source: Radford et al. 2019, table 2
  config: {model_type: gpt2, n_layer: 24, n_embd: 1024, n_head: 16}
- name: gpt2-large
  hub: openai-community/gpt2-large
  habits: {batch: 2}
  source: Radford et al. 2019, table 2
  config: {model_type: gpt2, n_layer: 36, n_embd: 1280, n_head: 20}
- name: llama-1b
  habits: {batch: 1}
  source: the same as llama-3.2-1b
  config: *llama-1b
- name: llama-8b
  habits: {batch: 1}
  source: the same as llama-3.1-8b
  config: *llama-8b
