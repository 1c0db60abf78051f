"""The real thing without GPUs: real workers, and real gloo on the loopback interface."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from emulator.calibrate.probe.processes import supervise
from emulator.calibrate.probe.readings import Note, Order, Point, Trained
from emulator.hardware.names import COLLECTIVES
from tests.probes.planted import TINY


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_predict_uses_what_calibrate_measured(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("emulator.cli.calibrate.QUICK", TINY)
    made = cli("calibrate", "--quick", "--gpus", 2, "-o", tmp_path / "cpu.yaml", "--json")
    assert made.status == 0, made.err
    assert "no GPU" in made.err
    assert {(each["op"], each["backend"]) for each in made.json["curves"]} == {
        (op, "gloo") for op in COLLECTIVES
    }
    assert {each["devices"] for each in made.json["checks"]} == {1, 2}
    answer = cli(
        "predict", "--calibration", tmp_path / "cpu.yaml", "--gpus", 2, "--strategy", "ddp", "--json"
    ).json
    assert (answer["scenario"]["gpu"], answer["basis"]["link"]) == ("cpu", "measured")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ranks_meet_through_a_launchers_store_and_count_their_nodes(tmp_path):
    """As under torchrun, whose agent serves the store; ours listens on the loopback address alone."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=os.dup(server.fileno()))
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "OMP_NUM_THREADS": "1"}

        def node(rank):
            readings = []
            order = Order("ranks", TINY, str(tmp_path), 60, rendezvous="env://", rank=rank, ranks=2)
            supervise([order], environment, readings.append)
            return readings

        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(node, range(2))
        assert store.num_keys() > 1
    assert not [each for each in first + second if isinstance(each, Note)]
    assert {(each.gpus, each.nodes) for each in first if isinstance(each, Point)} == {(2, 2)}
    assert [each.node_sizes for each in first if isinstance(each, Trained)] == [(1, 1)]
