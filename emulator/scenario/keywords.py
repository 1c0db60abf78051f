"""The scenario's fields as keywords, for editors and type checkers. A test holds them equal to `Scenario`'s.

Nothing here exists at run time, where Python 3.10 has no generic TypedDict.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import os
    from collections.abc import Sequence
    from typing import Generic, Literal, TypeAlias, TypeVar

    from typing_extensions import TypedDict

    from emulator.hardware.calibration import Calibration
    from emulator.models.decoders.spec import Attention, Kernels
    from emulator.strategies.distributed import Sharding
    from emulator.strategies.fsdp import Prefetch
    from emulator.strategies.job import Offload
    from emulator.strategies.schedules import Schedule
    from emulator.trace.schema import Framework, InputOn, Layout, Optimizer, Precision, Sync, Trace, ZeroGrad
    from emulator.transforms.recipe import Compile, Recompute, Tuning

    More = TypeVar("More")
    """What else a function takes for any field: `sweep` takes lists."""
    _Given: TypeAlias = str | More | None
    """Any value may be written as on the command line, and None is the default."""
    _Path: TypeAlias = os.PathLike[str]

    class Keywords(TypedDict, Generic[More], total=False):
        model: object
        trace: _Path | Trace | _Given[More]
        params: float | _Given[More]
        embedding_params: int | _Given[More]
        modules: int | _Given[More]
        input: object
        media: object
        precision: Precision | _Given[More]
        layout: Layout | _Given[More]
        batch_per_gpu: int | _Given[More]
        global_batch: int | _Given[More]
        method: object
        schedule: _Path | _Given[More]
        torch_version: float | _Given[More]
        compile: Compile | bool | _Given[More]

        seq_len: int | _Given[More]
        tokens: float | _Given[More]
        framework: Framework | _Given[More]
        tuning: Tuning | _Given[More]
        lora_rank: int | _Given[More]
        lora_targets: Sequence[str] | _Given[More]
        recompute: Recompute | _Given[More]
        offload: Offload | _Given[More]
        attention: Attention | _Given[More]
        kernels: Kernels | _Given[More]
        fused_loss: bool | _Given[More]
        padding: bool | _Given[More]

        layers: int | _Given[More]
        hidden: int | _Given[More]
        heads: int | _Given[More]
        kv_heads: int | _Given[More]
        head_dim: int | _Given[More]
        ffn: int | _Given[More]
        vocab: int | _Given[More]
        tied: bool | _Given[More]
        experts: int | _Given[More]
        top_k: int | _Given[More]
        mtp: int | _Given[More]

        tp: int | _Given[More]
        pp: int | _Given[More]
        cp: int | _Given[More]
        ep: int | _Given[More]
        sequence_parallel: bool | _Given[More]
        tp_overlap: bool | _Given[More]
        pp_schedule: Schedule | _Given[More]
        virtual_stages: int | _Given[More]
        expert_imbalance: float | _Given[More]

        strategy: Literal["dp", "ddp", "fsdp", "zero1", "zero2"] | _Given[More]
        optimizer: Optimizer | _Given[More]
        input_on: InputOn | _Given[More]
        sync: Sync | _Given[More]
        zero_grad: ZeroGrad | _Given[More]
        accumulation: int | _Given[More]
        loss_in_model: bool | _Given[More]
        clip: bool | _Given[More]
        cudnn_benchmark: bool | _Given[More]
        cudnn_v8: bool | _Given[More]
        jitter: float | _Given[More]
        slow_gpu: float | _Given[More]

        overlap: bool | _Given[More]
        bucket_mb: float | _Given[More]
        bucket_view: bool | _Given[More]
        find_unused: bool | _Given[More]
        sync_batchnorm: bool | _Given[More]
        backend: Literal["nccl", "gloo"] | _Given[More]
        sharding: Sharding | _Given[More]
        prefetch: Prefetch | _Given[More]
        mixed_precision: bool | _Given[More]

        samples: int | _Given[More]
        dataset: _Given[More]
        drop_last: bool | _Given[More]
        epochs: int | _Given[More]
        loader_ms_per_sample: float | _Given[More]
        workers: int | _Given[More]
        prefetch_factor: int | _Given[More]
        cpu_cores: int | _Given[More]

        gpu: _Given[More]
        gpus: int | _Given[More]
        link: _Given[More]
        nodes: int | _Given[More]
        gpus_per_node: int | _Given[More]
        network: _Given[More]
        calibration: _Path | Calibration | _Given[More]

        baseline_ms: float | _Given[More]
        baseline_epoch: float | _Given[More]
        baseline_throughput: float | _Given[More]
        baseline_gpus: int | _Given[More]
        baseline_setup: _Given[More]
        baseline_batch: int | _Given[More]
        baseline_gpu: _Given[More]
        baseline_precision: Precision | _Given[More]
        baseline_input: int | tuple[int, ...] | _Given[More]
        baseline_layout: Layout | _Given[More]
        baseline_optimizer: Optimizer | _Given[More]
        baseline_input_on: InputOn | _Given[More]
        baseline_sync: Sync | _Given[More]
        baseline_zero_grad: ZeroGrad | _Given[More]
        baseline_clip: bool | _Given[More]
        baseline_accumulation: int | _Given[More]
        baseline_workers: int | _Given[More]
        baseline_torch_version: float | _Given[More]
        baseline_compile: Compile | bool | _Given[More]
        baseline_framework: Framework | _Given[More]
        baseline_tuning: Tuning | _Given[More]
        baseline_lora_rank: int | _Given[More]
        baseline_lora_targets: Sequence[str] | _Given[More]
        baseline_recompute: Recompute | _Given[More]
        baseline_offload: Offload | _Given[More]
        baseline_attention: Attention | _Given[More]
        baseline_kernels: Kernels | _Given[More]
        baseline_fused_loss: bool | _Given[More]
