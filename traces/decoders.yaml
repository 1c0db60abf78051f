# Named decoders. `config` holds the keys of config.json that decide the cost; the rest are as its type has them.
# `source` is where they were read, as repository@commit:file.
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
  config: {model_type: llama, num_hidden_layers: 32, hidden_size: 4096, num_attention_heads: 32,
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
  config: {model_type: llama, num_hidden_layers: 16, hidden_size: 2048, num_attention_heads: 32,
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
