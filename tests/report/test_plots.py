from itertools import combinations

import pytest
from matplotlib.figure import Figure

import emulator
from emulator.report.plots import style as plot_style
from emulator.report.plots.scaling import scaling_figure


@pytest.fixture(scope="module")
def links():
    return emulator.sweep(gpus=[1, 2, 4], link=["pcie3", "nvlink"], dataset="cifar10")


def lines(axes):
    return {each.get_label(): each for each in axes.lines}


def legend(axes):
    return [each.get_text() for each in axes.get_legend().get_texts()]


def test_the_figure_shows_what_was_predicted(links):
    time, speedup, phases = scaling_figure(links).axes
    for index, link in enumerate(("pcie3", "nvlink")):
        points = links[3 * index : 3 * index + 3]
        assert lines(time)[link].get_xydata().tolist() == [
            [p.scenario["gpus"], p.epoch_seconds] for p in points
        ]
        assert list(lines(speedup)[link].get_ydata()) == [p.speedup for p in points]
        ends = [end for segment in time.collections[index].get_segments() for end in segment[:, 1]]
        assert ends == pytest.approx(
            [end for p in points for end in (p.epoch_seconds_low, p.epoch_seconds_high)]
        )
    assert time.get_ylabel() == "epoch time (s)"
    assert time.get_ylim()[1] > max(p.epoch_seconds_high for p in links)
    assert lines(speedup)["ideal"].get_xydata().tolist() == [[1, 1], [2, 2], [4, 4]]
    totals = [sum(bars[row].get_width() for bars in phases.containers) for row in range(len(links))]
    assert totals == pytest.approx([p.step_seconds * 1e3 for p in links])
    assert phases.get_yticklabels()[-1].get_text() == "nvlink, 4 GPUs"


def test_nothing_differs_by_hue_alone():
    styles = [plot_style.line_style(index) for index in range(plot_style.MOST_SERIES)]
    assert len({each["marker"] for each in styles}) == len(styles)
    for names in (emulator.predict(gpus=2, strategy=each).phases for each in ("dp", "ddp", "fsdp")):
        for one, two in combinations(map(plot_style.fill_style, names), 2):
            assert one["hatch"] != two["hatch"] or abs(grey(one["facecolor"]) - grey(two["facecolor"])) > 0.2


def grey(colour):
    return (
        sum(weight * each for weight, each in zip((0.3, 0.59, 0.11), bytes.fromhex(colour[1:]), strict=True))
        / 255
    )


@pytest.mark.parametrize(
    ("fields", "across", "up", "names"),
    [
        (
            {"batch_per_gpu": [8, 512], "strategy": ["dp", "ddp"], "gpus": 2},
            "batch per GPU",
            "epoch",
            ["dp", "ddp"],
        ),
        ({"gpu": ["t4", "a100"]}, "GPU", "epoch", ["predicted"]),
        ({"model": "bert-base", "gpus": [1, 2]}, "GPUs", "samples per second", ["predicted"]),
        ({"model": "bert-base", "gpus": [1, 2], "global_batch": 4}, "GPUs", "step", ["predicted"]),
        (
            {"nodes": [1, 64], "gpus_per_node": 2, "network": ["eth-1g", "ib-200g"]},
            "GPUs",
            "epoch",
            ["eth-1g", "ib-200g"],
        ),
        ({}, "GPUs", "epoch", ["predicted"]),
    ],
)
def test_any_sweep_gets_sensible_axes(fields, across, up, names):
    first = scaling_figure(emulator.sweep(**fields)).axes[0]
    assert first.get_xlabel() == across
    assert first.get_ylabel().startswith(up)
    assert list(lines(first)) == names


def test_points_that_do_not_fit_are_marked():
    axes = emulator.sweep(gpu="t4", batch_per_gpu=[8, 4096]).plot(ax=Figure().subplots())
    line, hollow = axes.lines
    assert (list(hollow.get_xdata()), hollow.get_fillstyle()) == ([4096], "none")
    assert (hollow.get_marker(), hollow.get_color()) == (line.get_marker(), line.get_color())
    assert line.get_markevery() == [True, False]
    assert "hollow: does not fit in memory" in legend(axes)


def test_no_series_looks_like_the_ideal_line():
    axes = emulator.sweep(gpus=[1, 2], batch_per_gpu=range(8, 15)).plot("speedup", ax=Figure().subplots())
    series = lines(axes)
    ideal = series.pop("ideal")
    for each in series.values():
        assert grey(ideal.get_color()) - grey(each.get_color()) > 0.15
        assert ideal.get_linewidth() > 2 * each.get_linewidth()
        assert ideal.get_zorder() < each.get_zorder()


def test_a_crowded_sweep_says_what_it_leaves_out():
    time, _, phases = scaling_figure(emulator.sweep(gpus=[1, 2], batch_per_gpu=range(1, 15))).axes
    assert "first 12 of 14 lines" in time.get_title("left")
    assert "first 24 of 28 points" in phases.get_title("left")


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")])
def test_each_format(cli, tmp_path, name, start):
    assert cli("sweep", "--gpus", "1,2", "--plot", tmp_path / name).status == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_bad_ending_is_refused_before_the_work(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("emulator.cli.sweep.predict_all", lambda *_: pytest.fail("the work was started"))
    outcome = cli("sweep", "--gpus", "1,2", "--plot", tmp_path / "a.jpg")
    assert outcome.status == 2
    assert ".png, .svg or .pdf" in outcome.err
    assert cli("sweep", "--gpus", "1,2", "--plot", tmp_path / "a").status == 2
    assert not list(tmp_path.iterdir())
