import pytest


def test_json_has_nccl_tests_bus_bandwidth(cli):
    rows = cli(
        "collective", "all_reduce", "--size", "64MiB", "--size", 0, "--gpus", 4, "--link", "40GB/s", "--json"
    ).json
    assert rows[0] == pytest.approx({"bytes": 2**26, "seconds": 1.5 * 2**26 / 40e9, "bus_bandwidth": 40e9})
    assert rows[1] == {"bytes": 0, "seconds": 0, "bus_bandwidth": 0}


def test_text_names_the_machine_and_the_basis(cli):
    out = cli("collective", "allgather", "--gpus", 16, "--nodes", 2, "--network", "IB-8x200G").out
    assert "16 × A100, NVLink 3 through NVSwitch · 2 nodes, InfiniBand, 8 × 200 Gbit/s per node" in out
    assert "preset" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("allredce", "Did you mean 'allreduce'"),
        ("reduce --size -1", "--size"),
        ("reduce --gpus 0", "--gpus"),
        ("reduce --gpu a1000", "--gpu"),
        ("reduce --gpus 2 --nodes 4 --network eth-1g", "--nodes"),
        ("reduce --gpus 4 --nodes 2", "--network"),
        ("scatter --gpus 4 --nodes 2 --network eth-1g", "one node"),
    ],
)
def test_bad_input(cli, arguments, cause):
    outcome = cli("collective", *arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
