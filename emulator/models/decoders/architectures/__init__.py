"""A file for each family of models: which keys of its config count, and which layers its blocks are made of."""

from emulator.models.decoders.architectures import deepseek, gemma, gpt, llama, llama4, nemotron, qwen

TYPES = llama.TYPES | llama4.TYPES | qwen.TYPES | gemma.TYPES | gpt.TYPES | deepseek.TYPES | nemotron.TYPES
"""By `model_type`. traces/architectures.json has the keys that each type reads, with their defaults."""
TOWERS = gemma.TOWERS | llama4.TOWERS | qwen.TOWERS
