import json
import random
from dataclasses import replace
from itertools import accumulate

import pytest

from tests.reports.documents import brief, hostile, store


def steady(name, joules_per_row, folder="results"):
    """A run of 100 samples a row."""
    rows = range(1, len(joules_per_row) + 1)
    series = {
        "time_s": list(rows),
        "energy_j": list(accumulate(joules_per_row)),
        "samples": [100 * row for row in rows],
    }
    return store(replace(brief(name, sum(joules_per_row), samples=100 * len(rows)), series=series), folder)


def test_differences_and_the_parameters_that_differ(e2am):
    base = store(brief("base", 3600, [0.9], params={"lr": "0.1", "seed": "1"}))
    new = store(brief("new", 2700, [0.92], params={"lr": "0.3", "seed": "1"}))
    printed = e2am("compare", base, new).out
    assert "750 mWh (-25.0%)" in printed
    assert "+2.00 points" in printed
    assert "care" not in printed
    data = json.loads(e2am("compare", new, base, "--json").out)
    assert data["parameters"] == {"lr": ["0.3", "0.1"]}
    assert data["changes"]["energy_j"] == [0, pytest.approx(1 / 3)]


def test_it_says_when_runs_are_not_comparable(e2am):
    other = brief("new", 10, [0.2], metric="val_loss")
    other = replace(other, summary=replace(other.summary, hardware="a laptop", measured_share=0.0))
    printed = e2am("compare", store(brief("base", 10, [0.9])), store(other)).out
    assert all(words in printed for words in ("hardware differs", "Estimated energy", "quality metric differs"))
    assert "points" not in printed


def test_a_strangers_text_is_printed_as_text(e2am):
    assert "\x1b" not in e2am("compare", store(brief("base", 10)), store(hostile())).out


@pytest.mark.parametrize(("factor", "returncode"), [(0.5, 0), (1.1, 0), (1.12, 1)])
def test_the_limit(e2am, factor, returncode):
    base, new = steady("base", [10] * 20), steady("new", [10 * factor] * 20)
    assert ["PASS", "FAIL"][returncode] in e2am("compare", base, new, "--fail-above", "10%", returncode=returncode).out


def test_a_rise_within_the_noise_passes(e2am):
    noisy = [4, 16, 7, 13, 2, 18, 10, 10, 5, 15]
    base, new = steady("base", noisy), steady("new", [1.15 * joules for joules in noisy])
    verdict = json.loads(e2am("compare", base, new, "--fail-above", "10%", "--json").out)["verdict"]
    assert verdict["limit"] < verdict["rise"] < verdict["noise"]


def test_warm_up_does_not_hide_a_rise(e2am):
    chance = random.Random(0)
    base, new = (
        steady(name, [100, *(chance.gauss(level, 0.2) for _ in range(19))]) for name, level in (("a", 10), ("b", 13))
    )
    assert "FAIL" in e2am("compare", base, new, "--fail-above", "10%", returncode=1).out


def test_repeats_give_the_noise_between_runs(e2am):
    for folder, levels in (("base", (8, 10, 12)), ("near", (10, 12, 14)), ("far", (18, 20, 22))):
        for level in levels:
            steady(f"r{level}", [level] * 10, folder)
    assert "PASS" in e2am("compare", "base", "near", "--fail-above", "10%").out
    assert "FAIL" in e2am("compare", "base", "far", "--fail-above", "10%", returncode=1).out


def test_a_check_that_cannot_be_made_is_an_error_and_not_a_pass(e2am):
    base = steady("base", [10])
    for new, limit, message in (
        (base, "0.1", "percentage"),
        (base, "nan%", "percentage"),
        (store(brief("uncounted", 10)), "10%", "no energy per sample"),
        (store(brief("crashed", 1, samples=100, status="failed")), "10%", "is failed"),
    ):
        assert message in e2am("compare", base, new, "--fail-above", limit, returncode=2).err
    assert "found 1" in e2am("compare", base, returncode=2).err
