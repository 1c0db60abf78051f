"""Writes profiler files of a made-up training loop whose true costs are known.

It keeps its own clocks for the host and each stream, and shares no code with the importer or the simulator.
"""

import json
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

MAIN, AUTOGRAD, COMPUTE, NCCL = 100, 101, 7, 20
LAUNCH = 5
EVALUATE = "autograd::engine::evaluate_function: "


@dataclass(frozen=True)
class Loop:
    """A stack of square linear layers. Times are in microseconds."""

    steps: int = 5
    layers: int = 4
    batch: int = 16
    width: int = 64
    host: float = 50
    kernel: float = 1000
    loader: float = 0
    item: bool = True
    shapes: bool = True
    marks: bool = True
    backward: bool = True
    micro_batches: int = 1
    rank: int = 0
    world_size: int = 1
    allreduce: float = 300
    peer_wait: float = 0
    all_to_all: float = 0
    queue: int = 1024
    optimizer: float = 20
    """0 for a loop without one."""
    reducer: float = 0
    """DDP's host time for each gradient that it copies back."""
    sharding: str = ""
    """`optimizer`, `weights`, or `layers` for tensor parallelism. Each gathers for `allgather` at a time.
    `rows` is tensor parallelism that sums each layer's result."""
    allgather: float = 400
    shard_ranks: int = 0
    """Hybrid sharding: so many ranks shard the weights, and an allreduce joins those groups."""
    messages: bool = True
    """False for the generations whose NCCL kernels do not say what they send."""
    stall: float = 0
    """Each step's first kernel starts this late, for no reason that the file shows."""
    start_up: float = 0
    start_up_span: str = "set up"
    workers: int = 0
    """With any, `loader` is one worker's time per batch."""
    lags: tuple[float, ...] = ()
    """How long after the others each worker started."""
    scratch: int = 0
    """Bytes that each layer's forward allocates and its backward frees, in memory events."""
    resident: int | None = 2**30
    """None for the generation whose memory events have no total."""
    gemm: str = "sgemm"
    region: str = ""
    """A span around forward."""
    graphs: str = ""
    """What replays CUDA graphs: `compiled` (mode="reduce-overhead"), `callables` (make_graphed_callables), or a
    CUDAGraph of just the `optimizer` or of the whole `step`."""
    graph_launch: str = "cudaGraphLaunch"

    @property
    def in_ddp(self):
        return self.world_size > 1 and self.sharding in ("", "optimizer")

    def document(self):
        return {
            "schemaVersion": 1,
            "deviceProperties": [{"id": 0, "name": "Tesla V100-SXM2-32GB"}],
            "distributedInfo": {"backend": "nccl", "rank": self.rank, "world_size": self.world_size},
            "host_name": "secret-host",
            "traceEvents": _Run(self).events(),
            "traceName": "/home/secret-user/trace.json",
        }

    def text(self):
        return json.dumps(self.document(), indent=1)

    def write(self, path):
        path.write_text(self.text())
        return path


class _Run:
    def __init__(self, loop):
        self.loop, self.now, self.thread, self.number = loop, 1_000_000.0, MAIN, 0
        self.host, self.device, self.ends = [], [], []
        self.free = defaultdict(float)
        self.held, self.index, self.started = 0, 0, self.now

    def events(self):
        """In Kineto's order: operators, then calls with their GPU work, then the span of the recording."""
        start = self.now
        for index in range(self.loop.steps):
            with self.span(f"ProfilerStep#{index}" if self.loop.marks else "train", "user_annotation"):
                self.index = index
                self.step()
        whole = self.event("Trace", "PyTorch Profiler (0)", start, self.now - start, {})
        return [*self.host, *self.device, whole]

    def event(self, category, name, start, length, args):
        place = {"pid": 0, "tid": args["stream"]} if "stream" in args else {"pid": MAIN, "tid": self.thread}
        return {"ph": "X", "cat": category, "name": name, **place, "ts": start, "dur": length, "args": args}

    @contextmanager
    def span(self, name, category="cpu_op", dims=None, **args):
        if dims and self.loop.shapes:
            args |= {"Input Dims": dims, "Input type": ["float"] * len(dims)}
        event = self.event(category, name, self.now, 0, args)
        self.host.append(event)
        self.now += 1
        yield
        self.now += 1
        event["dur"] = self.now - event["ts"]

    def call(self, name, until=0.0):
        self.number += 1
        start, self.now = self.now, max(self.now + LAUNCH, until)
        self.device.append(
            self.event("cuda_runtime", name, start, self.now - start, {"correlation": self.number})
        )

    def launch(self, name, length, stream=COMPUTE, after=0.0, call="cudaLaunchKernel", **args):
        self.call(call, self.ends[-self.loop.queue] if len(self.ends) >= self.loop.queue else 0.0)
        self.run(name, length, stream, max(self.now, after), **args)

    def run(self, name, length, stream, ready, **args):
        start = max(ready, self.free[stream])
        self.free[stream] = start + length
        self.ends.append(start + length)
        args |= {"device": 0, "stream": stream, "correlation": self.number}
        self.device.append(
            self.event("gpu_memcpy" if "Memcpy" in name else "kernel", name, start, length, args)
        )

    def blocking_copy(self, name, length, size):
        ready = self.now
        self.call("cudaMemcpyAsync", max(ready, self.free[COMPUTE]) + length)
        self.run(name, length, COMPUTE, ready, bytes=size)
        self.call("cudaStreamSynchronize")

    def allocate(self, size):
        self.held += size
        args = {"Device Type": 1, "Device Id": 0, "Bytes": size}
        args |= {} if self.loop.resident is None else {"Total Allocated": self.loop.resident + self.held}
        if size:
            self.host.append({"ph": "i", "name": "[memory]", "pid": MAIN, "ts": self.now, "args": args})

    def operator(self, name, dims, kernel=None, length=None, **args):
        self.now += self.loop.host
        with self.span(name, dims=dims, **args):
            self.launch(kernel or self.loop.gemm, self.loop.kernel if length is None else length)

    def collective(self, name, elements, length):
        loop = self.loop
        told = {"Collective name": name, "In msg nelems": elements, "dtype": "Float"}
        call, buffers = f"c10d::{name}_", None
        if loop.shard_ranks and name == "allreduce":
            told["Group size"], buffers = loop.world_size // loop.shard_ranks, [[elements]]
        elif loop.shard_ranks:
            told["Group size"], buffers = loop.shard_ranks, [[elements], [elements // loop.shard_ranks]]
            call, buffers = f"c10d::_{name}_base_", buffers if name == "allgather" else buffers[::-1]
        with (
            self.span(call, dims=buffers),
            self.span(f"nccl:{name}", "user_annotation", dims=buffers and buffers[-1:]),
        ):
            told = told if loop.messages else {}
            self.launch("ncclDevKernel_Generic", length, NCCL, self.free[COMPUTE], **told)

    def wait_for_nccl(self):
        self.call("cudaStreamWaitEvent")
        self.free[COMPUTE] = max(self.free[COMPUTE], self.free[NCCL])

    def gather(self, elements):
        self.collective("allgather", elements, self.loop.allgather)
        self.wait_for_nccl()

    def step(self):
        loop = self.loop
        rows = [loop.batch, loop.width]
        if loop.start_up and not self.index:
            with self.span(loop.start_up_span, "user_annotation"):
                self.now += loop.start_up
        if loop.stall:
            self.free[COMPUTE] = max(self.free[COMPUTE], self.now) + loop.stall
        if loop.workers:
            with self.span(
                "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", "user_annotation"
            ):
                lag = loop.lags[self.index % loop.workers] if loop.lags else 0
                self.now = max(self.now, self.started + lag + (self.index // loop.workers + 1) * loop.loader)
        elif loop.loader:
            with self.span("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "user_annotation"):
                self.now += loop.loader
            with self.span("aten::to", dims=[rows]):
                self.blocking_copy("Memcpy HtoD (Pageable -> Device)", 40, 4 * loop.batch * loop.width)
        if loop.graphs == "step":
            self.replay([(loop.gemm, loop.kernel)] * 3 * loop.layers)
            return
        for _ in range(loop.micro_batches):
            if loop.graphs in ("compiled", "callables"):
                self.graphed_passes(rows)
                continue
            numbers = self.forward(rows)
            if not loop.backward:
                return
            self.thread = AUTOGRAD
            self.backward(rows, numbers)
            self.thread = MAIN
        if loop.graphs == "optimizer":
            self.replay([("multi_tensor_apply", loop.optimizer)])
        elif loop.optimizer:
            with self.span("Optimizer.step#SGD.step", "user_annotation"):
                self.operator("aten::_foreach_add_", None, "multi_tensor_apply", loop.optimizer)
        if loop.sharding == "optimizer":
            self.gather(loop.layers * loop.width**2)
        if loop.item:
            with self.span("aten::item"):
                self.blocking_copy("Memcpy DtoH (Device -> Pageable)", 2, 4)

    def replay(self, kernels):
        """CUDAGraph.replay is no operator. CUPTI gives all its kernels the correlation id of the one launch."""
        self.now += self.loop.host
        self.call(self.loop.graph_launch)
        for node, (name, length) in enumerate(kernels, 1):
            self.run(name, length, COMPUTE, self.now, **{"graph id": 2, "graph node id": node})

    def graphed_passes(self, rows):
        """The spans of _inductor/output_code.py around CUDAGraphNode.run, or those of cuda/graphs.py's Graphed."""
        loop, weight, compiled = self.loop, [self.loop.width] * 2, self.loop.graphs == "compiled"
        function, told = "CompiledFunction" if compiled else "Graphed", {"Sequence number": self.number}
        layer = [("triton_poi_fused__to_copy_0", loop.kernel * 0.25), (loop.gemm, loop.kernel * 0.75)]

        def run(kernels):
            with self.span("## Call CompiledFxGraph f3a ##") if compiled else nullcontext():
                self.operator("aten::_foreach_copy_" if compiled else "aten::copy_", [rows] * 2, "copy", 2)
                self.replay(kernels)

        with (
            self.span("Torch-Compiled Region: 0/0") if compiled else nullcontext(),
            self.span(function, dims=[rows, *[weight] * loop.layers], **told),
        ):
            run(layer * loop.layers)
        self.operator("aten::mse_loss", [rows, rows], "reduce", 10)
        self.thread, node = AUTOGRAD, f"{function}Backward"
        with self.span(EVALUATE + node, **told), self.span(node, dims=[rows], **told):
            run(layer * 2 * loop.layers)
        for _ in range(loop.layers):
            name = "torch::autograd::AccumulateGrad"
            with self.span(EVALUATE + name), self.span(name, dims=[weight]):
                pass
        self.thread = MAIN

    def forward(self, rows):
        loop, numbers = self.loop, []
        name = "DistributedDataParallel.forward" if loop.in_ddp else "/home/secret-user/model.py"
        with self.span(loop.region or name, "user_annotation"):
            for _ in range(loop.layers):
                if loop.sharding in ("weights", "layers"):
                    self.gather(loop.width**2)
                self.allocate(loop.scratch)
                numbers.append(self.number)
                self.operator("aten::linear", [rows, [loop.width] * 2], **{"Sequence number": self.number})
                if loop.sharding == "rows":
                    self.collective("allreduce", loop.batch * loop.width, loop.allreduce)
                    self.wait_for_nccl()
            if loop.all_to_all:
                self.collective("all_to_all", 1000, loop.all_to_all)
                self.wait_for_nccl()
        self.operator("aten::mse_loss", [rows, rows], "reduce", 10)
        return numbers

    def backward(self, rows, numbers):
        loop, weight = self.loop, [self.loop.width] * 2
        for number in reversed(numbers):
            told = {"Sequence number": number, "Fwd thread id": 1}
            with self.span(EVALUATE + "MmBackward0", **told), self.span("MmBackward0", dims=[rows], **told):
                if loop.sharding == "weights":
                    self.gather(loop.width**2)
                self.allocate(-loop.scratch)
                self.operator("aten::mm", [rows, weight])
                self.operator("aten::mm", [rows[::-1], rows])
            with self.span(EVALUATE + "torch::autograd::AccumulateGrad"):
                with self.span("torch::autograd::AccumulateGrad", dims=[weight]):
                    pass
                if loop.sharding == "weights":
                    self.collective("reduce_scatter", loop.width**2, loop.allreduce)
                if 0 < loop.shard_ranks < loop.world_size:
                    self.collective("allreduce", loop.width**2 // loop.shard_ranks, loop.allreduce)
                if loop.in_ddp:
                    with self.span("torch::distributed::reducer::mul_out"):
                        self.operator("aten::mul", [weight], "elementwise", 10)
                    self.collective("allreduce", loop.width**2, loop.allreduce + loop.peer_wait)
        if loop.world_size > 1:
            self.wait_for_nccl()
            for _ in numbers if loop.in_ddp else ():
                with self.span("torch.distributed.ddp.reducer::copy_bucket_to_grad"):
                    self.now += loop.reducer
                    self.launch("Memcpy DtoD", 10, call="cudaMemcpyAsync", bytes=4 * loop.width**2)
