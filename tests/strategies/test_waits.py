"""Nothing starts before what it reads is there. Each wait is checked where it binds: on slow links, GPUs or hosts."""

from itertools import pairwise

import pytest

from emulator.strategies.simulate import simulate, simulate_whole
from tests.strategies.jobs import job_of
from tests.strategies.test_pipelines import pipeline_job

SPEEDS = {"links": {"links": 300, "host": 0.1}, "GPUs": {"device": 300, "host": 0.1}, "host": {"host": 300}}
COMPUTE, ROUNDING = "GPU 0 compute", 1e-9


@pytest.fixture(params=SPEEDS)
def spans_of(request):
    """In the order in which the program issued them."""

    def spans(**fields):
        usual = {"model": "resnet18", "batch_per_gpu": 4, "gpus": 4, "link": "pcie3", "input_on": "device"}
        job = job_of(**usual | fields).slowed(**SPEEDS[request.param])
        return simulate_whole(job.with_machine(upload_factor=job.machine.link_factor)).spans

    return spans


def named(spans, name, track="", phase=""):
    found = [
        e for e in spans if e.name.startswith(name) and e.track.startswith(track) and phase in ("", e.phase)
    ]
    assert found, name
    return found


def before(spans, span, track):
    """What was issued on that track before it."""
    return [each for each in spans[: spans.index(span)] if each.track.startswith(track)]


def assert_after(later, *earlier):
    assert later.start >= max(each.end for each in earlier) - ROUNDING, later.name


def assert_each_follows(spans, works, track):
    for each in works:
        assert_after(each, *before(spans, each, track))


@pytest.mark.parametrize("strategy", ["dp", "ddp", "zero1", "zero2", "fsdp"])
@pytest.mark.parametrize("input_on", ["host", "pinned"])
def test_work_waits_for_its_launch_and_its_input(spans_of, strategy, input_on):
    spans = spans_of(strategy=strategy, input_on=input_on, accumulation=2)
    unlaunched = [e for e in spans if e.track.startswith(("GPU", "link")) and not e.launch]
    assert_each_follows(spans, unlaunched, "main thread")
    assert [each.start for each in unlaunched] == pytest.approx([each.cause.end for each in unlaunched])
    uploads = named(spans, "host to GPU 0")
    assert_after(named(spans, "forward", COMPUTE)[0], uploads[0])
    if input_on == "host":  # a pageable copy queues behind the GPU's work, and blocks
        assert_after(uploads[-1], *before(spans, uploads[-1], COMPUTE))
        assert_after(
            next(e for e in spans[spans.index(uploads[-1]) :] if e.track == "main thread"), uploads[-1]
        )


@pytest.mark.parametrize(
    "fields", [{}, {"bucket_view": True}, {"bucket_view": True, "find_unused": True}], ids=str
)
def test_ddp_reduces_finished_gradients_and_steps_on_reduced_ones(spans_of, fields):
    spans = spans_of(strategy="ddp", **fields)
    sent = named(spans, "allreduce", "link")
    assert_each_follows(spans, sent, COMPUTE)
    assert_after(named(spans, "sgd", COMPUTE)[0], *sent)
    for copy, broadcast in zip(
        named(spans, "buffers", COMPUTE), named(spans, "broadcast", "link"), strict=True
    ):
        assert_after(copy, broadcast)
    if not fields:
        for copy, bucket in zip(named(spans, "copy out", COMPUTE), sent, strict=True):
            assert_after(copy, bucket)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_without_overlap_compute_and_collectives_take_turns(spans_of, strategy):
    spans = spans_of(strategy=strategy, overlap=False)
    ordered = sorted((e for e in spans if e.track.startswith((COMPUTE, "link"))), key=lambda each: each.start)
    for first, second in pairwise(ordered):
        assert_after(second, first)


def test_under_gloo_the_host_waits(spans_of):
    spans = spans_of(strategy="ddp", backend="gloo")
    assert_after(named(spans, "sgd", "main")[0], *named(spans, "allreduce", "link"))


def test_sync_batchnorm_blocks_the_stream_and_in_forward_the_host(spans_of):
    spans = spans_of(strategy="ddp", sync_batchnorm=True)
    for each in named(spans, "allgather", "link")[:3]:
        assert_after(next(e for e in spans[spans.index(each) :] if e.track == "main thread"), each)
    for each in named(spans, "allreduce", "link", "backward")[:3]:
        assert_after(next(e for e in spans[spans.index(each) :] if e.track == COMPUTE), each)


def test_the_scaler_reads_its_flag_before_the_optimizer_is_launched(spans_of):
    spans = spans_of(strategy="ddp", precision="amp")
    assert_each_follows(spans, named(spans, "sgd", "main"), COMPUTE)


def test_sync_phase_lets_each_phase_end_before_the_next_is_launched(spans_of):
    for strategy, phases in (
        ("ddp", ("loss", "sgd")),
        ("dp", ("start thread", "loss", "launch reduce", "sgd")),
    ):
        spans = spans_of(strategy=strategy, sync="phase")
        assert_each_follows(spans, [named(spans, name, "main")[0] for name in phases], "GPU")


def test_zero1_sends_stepped_weights_and_the_next_step_waits_for_them(spans_of):
    job = job_of(model="resnet18", gpus=4, strategy="zero1", input_on="device").slowed(links=300)
    run, spans = simulate(job), spans_of(strategy="zero1")
    assert_each_follows(spans, named(spans, "broadcast", "link", "allgather"), COMPUTE)
    assert_after(run.last, named(run.spans, "broadcast", "link")[-2])


@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
@pytest.mark.parametrize("prefetch", ["backward", "both"])
def test_fsdp_computes_on_gathered_weights_and_holds_few_buffers(spans_of, strategy, prefetch):
    machine = {"nodes": 2, "network": "eth-10g", "sharding": "hybrid", "accumulation": 2}
    spans = spans_of(strategy=strategy, prefetch=prefetch, **machine)
    gathers, copies = named(spans, "allgather", "link"), named(spans, "copy out", COMPUTE)
    for gather, copy in zip(gathers, copies, strict=True):
        assert_after(copy, gather)
    for gather, copy in zip(gathers[3:], copies, strict=False):
        assert_after(gather, copy)
    assert_each_follows(spans, [gathers[len(gathers) // 2]], COMPUTE)  # the second micro-batch's first
    if strategy == "fsdp":  # in backward, one unit ahead and no further
        for gather in gathers[-4:]:
            assert_after(gather, named(before(spans, gather, COMPUTE), "copy out")[-1])
    scatters, across = named(spans, "reduce-scatter", "link"), named(spans, "allreduce", "link")
    assert_each_follows(spans, scatters, COMPUTE)
    for scatter, copy, reduce in zip(scatters, named(spans, "copy in", COMPUTE)[1:], across, strict=False):
        assert_after(copy, scatter)
        assert_after(reduce, scatter)
    assert_after(named(spans, "sgd", COMPUTE)[0], *across)
    spans = spans_of(strategy=strategy, prefetch=prefetch)
    assert_after(named(spans, "sgd", COMPUTE)[0], *named(spans, "reduce-scatter", "link"))


def test_fsdps_gathers_slow_the_forward_that_they_run_beside():
    job = job_of(model="gpt2", gpus=4, link="pcie4-nop2p", strategy="fsdp")
    assert any(each.slowed_seconds > 0 for each in named(simulate(job).spans, "forward", COMPUTE))


@pytest.mark.parametrize(
    "fields", [{"accumulation": 2}, {"slow_gpu": 5}, {"slow_gpu": 5, "model": "gpt2"}], ids=str
)
def test_data_parallel_fences_both_ends_of_every_transfer(spans_of, fields):
    spans = spans_of(strategy="dp", **fields)
    for each in named(spans, "", "link"):
        devices = [word for word in each.name.split() if word.isdigit()] or range(4)
        for track in (f"GPU {device} compute" for device in devices):
            assert_after(each, *before(spans, each, track) or spans[:1])
            if later := next((e for e in spans[spans.index(each) :] if e.track == track), None):
                assert_after(later, each)
    if "slow_gpu" in fields:  # each GPU flattens its own gradients, once it has them
        flattened = named(spans, "flatten", COMPUTE, "reduce")[0]
        assert_after(flattened, *before(spans, flattened, "GPU 3"))
    for span in named(spans, "", "main")[1:]:  # the critical path has no gap where main joins its threads
        assert span.start == pytest.approx(span.cause.end)
    assert_each_follows(spans, named(spans, "loss", "main")[:1], "replica thread")
    assert_each_follows(spans, named(spans, "launch reduce", "main")[:1], "autograd thread")


def test_fsdps_first_gather_waits_for_the_last_steps_optimizer():
    job = job_of(gpus=4, strategy="fsdp", sync="none", input_on="device").slowed(device=100)
    assert named(simulate(job).spans, "allgather", "link")[0].cause.phase == "optimizer"


def test_a_sync_ends_the_hosts_head_start():
    """VGG's long kernels would hide the launches of the next step's short ones."""
    jobs = (job_of(model="vgg16", batch_per_gpu=2, input_on="device", sync=each) for each in ("none", "step"))
    ahead, waiting = (simulate(job).spans for job in jobs)
    assert named(ahead, "forward", "main")[0].start < named(ahead, "forward", COMPUTE)[0].cause.end
    assert named(waiting, "forward", "main")[0].start == 0


def test_the_loop_waits_for_its_loader(spans_of):
    spans = spans_of(strategy="ddp", loader_ms_per_sample=1e6, workers=2)
    assert_after(named(spans, "forward", "main")[0], *named(spans, "next batch"))


def test_an_offloaded_step_waits_for_its_gradients_and_the_gpu_for_its_weights(spans_of):
    spans = spans_of(strategy="zero2", offload="optimizer", optimizer="adam", sync="none")
    down, step, up = (named(spans, name)[0] for name in ("to host", "optimizer on the CPU", "from host"))
    assert_after(down, *named(spans, "backward", COMPUTE), *named(spans, "reduce-scatter", "link"))
    assert_after(step, down)
    assert_after(up, step)


def test_a_step_with_offload_lasts_until_its_weights_are_back():
    run = simulate(job_of(model="vgg16", strategy="zero2", gpus=2, offload="optimizer", sync="none"))
    up = named(run.spans, "from host")[0]
    assert run.critical_path["offload", "link"] == pytest.approx(2 * (up.end - up.start))


MEGATRON = {"model": "llama-3.2-1b", "framework": "megatron", "seq_len": 128, "batch_per_gpu": 1}


def test_megatron_computes_on_gathered_weights(spans_of):
    spans = spans_of(**MEGATRON, strategy="zero1", overlap=True)
    gathers, passes = named(spans, "allgather", "link"), named(spans, "forward", COMPUTE)
    assert len(gathers) > 1
    for gather, forward in zip(gathers, passes, strict=True):
        assert_after(forward, gather)


def test_megatron_steps_on_gradients_that_every_replica_has_summed(spans_of):
    spans = spans_of(
        **MEGATRON, strategy="zero1", overlap=True, sharding="hybrid", nodes=2, network="eth-10g"
    )
    across = named(spans, "allreduce", "link")[-1]
    assert_after(across, *named(spans, "reduce-scatter", "link"))
    assert_after(named(spans, "fused-adam", COMPUTE)[0], across)


def test_stages_step_after_every_backward_and_the_sum_of_tied_gradients(spans_of):
    spans = spans_of(**MEGATRON, strategy="ddp", gpus=2, pp=2, accumulation=2)
    assert_after(named(spans, "fused-adam", COMPUTE)[0], *named(spans, "allreduce", "link embeddings"))
    assert_after(named(spans, "fused-adam", "GPU 1")[0], *named(spans, "backward", "GPU"))


@pytest.mark.parametrize("exchange", ["synchronized", "overlapped"])
def test_only_a_synchronized_exchange_holds_the_host(exchange):
    spans = simulate(pipeline_job([1, 1], 2, 2, "gpipe", 10**9, exchange)).spans
    launch, sent = named(spans, "forward", "main thread, stage 1")[0], named(spans, "send", "link forward")[0]
    assert (launch.start >= sent.end) == (exchange == "synchronized")
