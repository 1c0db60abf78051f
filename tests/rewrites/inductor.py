"""The bytes that Inductor's own fused kernels move, from its scheduler, with no GPU and no generated code."""

from contextlib import suppress
from unittest import mock

import torch
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import config, scheduler
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering

from emulator.costs.table import table_of


class Scheduled(BaseException):
    """Stops the compiler once it has fused."""


def inductor_bytes(model, step):
    """Forward's and backward's. `step` takes the compiled model, and returns the loss."""
    moved = [0, 0]

    def count(graph):
        graph.init_wrapper_code()
        graph._update_scheduler()
        library = scheduler.ExternKernelSchedulerNode | scheduler.NopKernelSchedulerNode
        fused = [each for each in graph.scheduler.nodes if not isinstance(each, library)]
        moved[graph.is_backward] += sum(each.get_read_write_buffers_sizes() for each in fused)
        raise Scheduled

    def schedule(module, inputs, **options):
        with mock.patch.object(GraphLowering, "compile_to_module", count), suppress(Scheduled):
            compile_fx_inner(module, inputs, **options)
        return make_boxed_func(module.forward)

    def backend(module, inputs):
        return compile_fx(module, inputs, inner_compile=schedule)

    torch._dynamo.reset()
    with config.patch(cpu_backend="triton", force_disable_caches=True, compile_threads=1):
        step(torch.compile(model, backend=backend)).backward()
    return moved


def our_bytes(trace):
    """The same for a trace: all that is neither arithmetic nor a library's kernel."""
    moved, sizes = [0, 0], table_of(trace).sizes(1.0, 1.0)[1]
    for each, size in zip(trace.primitives, sizes, strict=True):
        if each.kind not in ("matmul", "convolution", "attention"):
            moved[each.phase == "backward"] += size
    return moved
