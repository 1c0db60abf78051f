import dataclasses
import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import emulator
from emulator.common.units import GIB, format_seconds

PRICES = Path(__file__).parents[2] / "examples" / "prices.yaml"


@pytest.fixture(scope="module")
def p():
    return emulator.predict(gpus=2)


@pytest.fixture(scope="module")
def points():
    return emulator.sweep(gpus=[1, 2], strategy=["dp", "ddp"])


@pytest.fixture(scope="module")
def plan():
    return emulator.plan(PRICES, gpus=[1, 2], batch_per_gpu=64, epochs=9, deadline="1h")


def test_results_are_frozen_and_typed(p, points, plan):
    assert isinstance(points, list)
    assert {type(each) for each in (p, *points)} == {emulator.Prediction}
    assert p == points[1]
    for result, name in ((p, "step_seconds"), (p, "other"), (plan, "recommended")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(result, name, 1)


def test_results_draw_onto_the_callers_axes_and_no_other(p, points, plan):
    drawings = [(p, kind) for kind in ("phases", "timeline", "memory")] + [(plan,)]
    drawings += [(points, kind) for kind in (None, "step", "throughput", "speedup", "phases")]
    for result, *kind in drawings:
        figure = Figure()
        mine, other = figure.subplots(2)
        assert result.plot(*kind, ax=mine) is mine
        assert mine.has_data()
        assert not other.has_data()
        assert (len(figure.axes), figure.legends) == (2, [])


def test_without_axes_a_pyplot_figure_is_made(p):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    assert p.plot().figure is pyplot.gcf()
    pyplot.close()


def test_the_pictures_of_a_step_agree_with_its_figures(p):
    memory, timeline = (p.plot(kind, ax=Figure().subplots()) for kind in ("memory", "timeline"))
    drawn = [sum(bars[row].get_width() for bars in memory.containers) * GIB for row in (0, 1)]
    assert drawn == pytest.approx(p.memory_bytes, rel=1e-6)
    assert timeline.dataLim.xmax == pytest.approx(p.step_seconds * 1e3, rel=0.01)


def test_what_cannot_be_drawn_is_refused(p):
    with pytest.raises(emulator.InputError, match="Did you mean 'timeline'"):
        p.plot("timelin")
    with pytest.raises(emulator.InputError, match="no epoch"):
        emulator.sweep(model="gpt2").plot("epoch", ax=Figure().subplots())
    with pytest.raises(emulator.InputError, match="empty"):
        emulator.Sweep().plot()


def test_records_are_flat_and_alike(p, points, plan):
    for records in ([p.to_record()], points.to_records(), plan.to_records()):
        assert len({frozenset(each) for each in records}) == 1
        assert {type(value) for each in records for value in each.values()} <= {
            str,
            int,
            float,
            bool,
            type(None),
        }
    assert [each["step_seconds"] for each in points.to_records()] == [each.step_seconds for each in points]
    assert [each["cost"] for each in plan.to_records()] == [each.cost for each in plan.frontier]
    assert json.loads(json.dumps(plan.to_dict()))["recommended"]["seconds"] == plan.recommended.seconds


def test_a_notebook_gets_the_answer(p, points, plan):
    for result, seconds in (
        (p, p.epoch_seconds),
        (points, points[3].epoch_seconds),
        (plan, plan.recommended.seconds),
    ):
        assert format_seconds(seconds) in result._repr_html_()
        assert format_seconds(seconds) in str(result)
        assert "<body" not in result._repr_html_()
