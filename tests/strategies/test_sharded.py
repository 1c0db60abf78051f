"""The simulation against PyTorch's real fully_shard, as rank 0 of 8."""

from itertools import pairwise

import pytest

from emulator.models.builtin import load_builtin
from emulator.models.decoders.names import named_trace
from emulator.trace.blocks import repeated_blocks
from tests.oracles.fake_ranks import CollectiveLog, fake_ranks, synchronised_batch_norms
from tests.strategies.models import Cnn, Transformer, frozen_cnn, job_of, loss_of, sharded, trace_of
from tests.strategies.simulated import collectives

RANKS = 8
TWO_NODES = {"nodes": 2, "network": "ib-200g"}


def real_step(build, strategy="fsdp", accumulation=1, prefetch="backward", **options):
    with fake_ranks(RANKS):
        model = sharded(build(), strategy, **options)
        for block, following in pairwise(model.blocks):
            if prefetch == "both":
                block.set_modules_to_forward_prefetch([following])
        for module in (model, *model.blocks) if prefetch == "none" else ():
            module.set_modules_to_backward_prefetch([module])  # itself, which is already there
        for _ in range(2):
            model.zero_grad()
            with CollectiveLog() as log:
                for _ in range(accumulation):
                    loss_of(model(model.example(2))).backward()
    return log.sent


def sharded_job(build, **fields):
    return job_of(**{"trace": trace_of(build), "gpus": RANKS, "strategy": "fsdp", **TWO_NODES, **fields})


@pytest.mark.parametrize("build", [Cnn, Transformer, frozen_cnn])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"strategy": "zero2"},
        {"sharding": "hybrid"},
        {"strategy": "zero2", "sharding": "hybrid"},
        {"mixed_precision": True},
        {"prefetch": "none"},
        {"prefetch": "both"},
        {"accumulation": 2},
    ],
    ids=str,
)
def test_same_collectives_bytes_and_order(build, fields):
    assert collectives(sharded_job(build, **fields)) == real_step(build, **fields)


def test_sync_batchnorm():
    with synchronised_batch_norms():
        real = real_step(Cnn)
    assert collectives(sharded_job(Cnn, sync_batchnorm=True)) == real


@pytest.mark.parametrize(
    "units",
    [(), ("blocks.1",), ("blocks",), ("blocks.0.mlp", "blocks.1.mlp", "blocks.0", "blocks.1")],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_other_units(units):
    job = sharded_job(Transformer).with_strategy(shard_units=units)
    assert collectives(job) == real_step(Transformer, units=units)


@pytest.mark.parametrize(
    ("model", "block"),
    [
        ("resnet50", "Bottleneck"),
        ("densenet121", "_DenseLayer"),
        ("convnext_tiny", "CNBlock"),
        ("efficientnet_b0", "MBConv"),
        ("swin_t", "SwinTransformerBlock"),
        ("vit_b_16", "EncoderBlock"),
        ("gpt2", "DecoderLayer"),
        ("bert-base", "BertLayer"),
        ("llama-1b", "DecoderLayer"),
    ],
)
def test_every_block_of_a_built_in_model_is_a_unit(model, block):
    trace = named_trace(model) or load_builtin(model)
    blocks, units = {each.path for each in trace.modules if each.type == block}, set(repeated_blocks(trace))
    assert blocks and blocks <= units
    assert len(units - blocks) <= 4  # a stem, and what lies between stages


def test_one_questions_defaults_do_not_reach_the_next():
    fields = {"model": "llama-3.2-1b", "gpus": 2, "strategy": "fsdp"}
    assert not job_of(**fields, framework="transformers").strategy.sync_each_batch
    assert job_of(**fields, framework="torchtitan").strategy.sync_each_batch
