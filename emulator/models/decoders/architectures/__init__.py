"""A file for each family of models: which keys its config has, and which layers its blocks are made of."""

from emulator.models.decoders.architectures import (
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    llama,
    llama4,
    nemotron,
    qwen,
    qwen_next,
)

TYPES = (
    (llama.TYPES | qwen.TYPES | qwen_next.TYPES | gemma.TYPES | gpt2.TYPES | gpt_oss.TYPES | deepseek.TYPES)
    | llama4.TYPES
    | nemotron.TYPES
)
"""By `model_type`."""
TOWERS = gemma.TOWERS | llama4.TOWERS | qwen_next.TOWERS
