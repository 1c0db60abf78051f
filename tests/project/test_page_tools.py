"""What writes the manual's generated parts, tried on made-up text and on copies of the pages."""

import shutil

import pytest

from benchmarks import accuracy_pages, timing
from emulator.studies.validation import Score
from tools.docs import agrees, refreshed
from tools.pages import markdown_table, with_block


def test_only_the_named_block_is_replaced():
    page = "top\n<!--a-->\nold\n<!--/a-->\n<!--ab-->\nkept\n<!--/ab-->\n"
    wanted = "top\n<!--a-->\n\nnew \\1\n\n<!--/a-->\n<!--ab-->\nkept\n<!--/ab-->\n"
    assert with_block(page, "a", "new \\1\n") == wanted == with_block(wanted, "a", "new \\1")


@pytest.mark.parametrize("page", ["", "<!--a-->", "<!--/a--><!--a-->", "<!--a--><!--/a-->" * 2])
def test_a_block_must_be_marked_once(page):
    with pytest.raises(ValueError, match="needs one <!--a-->"):
        with_block(page, "a", "new")


def test_a_table_keeps_a_bar_inside_its_cell():
    assert markdown_table([["a", "b"], ["x|y", "1"]], "lr") == "| a | b |\n|---|--:|\n| x\\|y | 1 |"


@pytest.mark.parametrize(
    ("line", "other", "alike"),
    [
        ("step ██▌  84.7 ms", "step ██  84.8 ms", True),
        ("9% of 6,045", "10% of 6,046", True),
        ("step 84.7 ms", "step 84.9 ms", False),
        ("step 84.7 ms", "step 84.7 s", False),
        ("tp 2", "tp 1", False),
        ("58%", "58% 3", False),
    ],
)
def test_only_last_digits_may_differ(line, other, alike):
    assert agrees(line, other) is alike


def test_an_output_is_what_the_block_before_it_printed(tmp_path):
    page = "```python\nprint('a\\n\\nb\\n\\nc')\n```\n\n```text output :1 -1:\n{}```\n\n```text\nkept\n```\n"
    assert refreshed(page.format("stale\n"), tmp_path) == page.format("a\n\nc\n")


@pytest.mark.parametrize("line", ["gpu-emulator predict --gpus none", "echo hello"])
def test_an_example_that_does_not_run_is_an_error(line, tmp_path):
    with pytest.raises(ValueError, match=line):
        refreshed(f"```sh\n{line}\n```\n", tmp_path)


def test_the_benchmarks_find_their_blocks(tmp_path, monkeypatch):
    def copied(module, name):
        copy = shutil.copy(getattr(module, name), tmp_path / getattr(module, name).name)
        monkeypatch.setattr(module, name, copy)
        return copy

    readme, accuracy, timings = (
        copied(accuracy_pages, "README"),
        copied(accuracy_pages, "PAGE"),
        copied(timing, "PAGE"),
    )
    ours = [["All models: step, GPU-bound", "9", "4.5%", "9.9%", "", "88%"]]
    name, mean = "DataParallel, baseline", Score(9, 0.123, 0.2, -0.01, 0.5, 0.3, 0.4, 0.6)
    pooled = Score(9, 0.321, 0.2, -0.01, 0.7, 0.3, 0.4, 0.6)
    names = name, "pre-training", "fine-tuning", "frontier"
    accuracy_pages.write_tables(
        ours,
        *(dict.fromkeys(names, scores) for scores in (mean, pooled, {"box": mean})),
        measured="our steps",
        frameworks="our trainers",
        checks="the verdicts",
    )
    assert "bound by the GPU | 4.5% | 88% |" in readme.read_text("utf-8")
    page = " ".join(accuracy.read_text("utf-8").split())
    assert "| pre-training | 9 | 12.3% | 20.0% | 7% |" in page
    assert page.index("our steps") < page.index("our trainers") < page.index("the verdicts")
    timing.report("speed", [("cold", "9×", "at most 2×", False)])
    timing.report("peer", [("warm", "1×", "at most 2×", True)])
    assert "| DataParallel | 12.3% | 70% |" in readme.read_text("utf-8")
    assert "| 9 | 12.3% | 20.0% | 6% | 50%; 70% | 40.0% | 60.0% |" in accuracy.read_text("utf-8")
    assert page.count("box 9 12.3% 20.0% -1.0% 50%") == len(names)
    assert "| cold | 9× | at most 2× | MISSED |" in timings.read_text("utf-8")
    assert "| warm | 1× | at most 2× | met |" in timings.read_text("utf-8")
