"""Fitting and recounting, on made-up costs."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2am_track.profiler.meter import Meter
from e2am_track.profiler.tally import FORWARD, cost_of, unpack


def metered(flops_of, calls):
    """The total that a meter gives, and how many calls it had counted."""
    meter, total, counted = Meter(), 0, 0
    for sizes in calls:
        if (answer := meter.recall(sizes)) is None:
            meter.learn(sizes, cost_of(FORWARD, flops_of(*sizes), 0))
            total, counted = total + flops_of(*sizes), counted + 1
        else:
            total += unpack(answer[0])[FORWARD]
    return total, counted


@given(st.lists(st.integers(0, 10**10), min_size=4, max_size=4), st.integers(0, 1000))
def test_an_encoder_decoder_is_fitted_from_few_calls(rates, seed):
    def flops(rows, source, _, target):
        return rows * (rates[0] * source + rates[1] * target + rates[2] * source * target + rates[3] * source**2) + 1

    rng = random.Random(seed)
    calls = [(rows := rng.choice([8, 8, 8, 3]), rng.randrange(5, 900), rows, rng.randrange(5, 300)) for _ in range(150)]
    total, counted = metered(flops, calls)
    assert total == pytest.approx(sum(flops(*sizes) for sizes in calls), rel=1e-6)
    assert counted < 30


@pytest.mark.parametrize(
    "flops",
    [
        lambda length: 1000 * (length // 320) + (length // 320) ** 2,  # strided audio
        lambda length: length * (4000 + min(length, 9000)),  # a sliding window
        lambda length: -(-length // 4096) * 4096,  # padded to chunks
    ],
)
def test_costs_that_are_not_polynomials_stay_close(flops):
    rng = random.Random(0)
    calls = [(rng.randrange(2000, 40_000),) for _ in range(3000)]
    total, counted = metered(flops, calls)
    assert total == pytest.approx(sum(flops(*sizes) for sizes in calls), rel=0.01)
    assert counted < 300


def test_a_steady_call_is_seldom_recounted():
    total, counted = metered(lambda size: 7, [(4,)] * 10_000)
    assert total == 70_000
    assert counted < 20
