import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2am_track.green.forecast import Pace, Progress
from e2am_track.green.metrics import energy_accuracy_gradient, energy_to_target_j, green_score, per_kwh
from e2am_track.green.quality import choose_metric, scale_of


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["loss", "train_acc", "val_loss", "val_acc"], "val_acc"),
        (["train/loss", "eval/loss", "eval/accuracy", "eval/runtime"], "eval/accuracy"),
        (["train_loss", "metrics/mAP50(B)"], "metrics/mAP50(B)"),
        (["val_loss", "val_mIoU"], "val_mIoU"),
        (["test_accuracy", "valF1"], "valF1"),
        (["val/top5_acc", "val/top1_acc"], "val/top1_acc"),
        (["train_accuracy", "val_loss"], "val_loss"),
        (["train_accuracy", "loss"], "train_accuracy"),
        (["lr", "epoch", "loss_scale", "grad_norm", "accumulated_batches", "val_acc_std"], None),
    ],
)
def test_the_quality_metric_is_the_least_flattering_sound_one(names, chosen):
    assert choose_metric(names) == choose_metric(reversed(names)) == chosen


@pytest.mark.parametrize(
    ("name", "values", "scale"),
    [
        ("val_acc", [0.2, 0.9], 1), ("val_acc", [0.9, 91.0], 100), ("acc_pct", [0.9], 100), ("val_loss", [0.3], None),
        ("val_acc", [450.0], None), ("r2", [-3.0], None), ("reward", [37.0], None), ("val_error", [0.1], None),
    ],
)  # fmt: skip
def test_only_a_bounded_score_has_a_scale(name, values, scale):
    assert scale_of(name, values) == scale


def test_known_answers():
    assert green_score(0.9, 360_000, 0.1) == pytest.approx(45)
    assert per_kwh(3.6e6, 1.5, 400) == pytest.approx(600)
    assert energy_accuracy_gradient([0.5, 0.6, 0.6], [0, 7200, 7200]) == [None, pytest.approx(5), None]
    assert energy_to_target_j("val_acc", [50, 91, 89], [1, 2, 3], 0.9) == 2
    assert energy_to_target_j("loss", [3, 0.4, 0.1], [1, 2, 3], 0.5) == 2
    assert energy_to_target_j("val_acc", [0.5], [1], 90) is None


@given(st.floats(0, 1), st.floats(0, 1e12), st.floats(0, 1e12))
def test_more_energy_never_raises_the_green_score(quality, energy_j, more_j):
    assert (
        0 <= green_score(quality, energy_j + more_j, 0.1) <= green_score(quality, energy_j, 0.1) <= 100 * quality + 1e-9
    )


@given(st.integers(0, 1000), st.sampled_from([200, 3000]))
def test_a_forecast_leaves_warm_up_out(seed, steps_so_far):
    noise, pace, energy_j = random.Random(seed), Pace(), 0.0
    for step in range(1, steps_so_far + 1):
        energy_j += 50 if step < 10 else noise.uniform(0.9, 1.1)
        pace.add(Progress(step, energy_j / 100, energy_j))
    forecast = pace.forecast(10 * steps_so_far)
    assert forecast.energy_j == pytest.approx(energy_j + 9 * steps_so_far, rel=0.02)
    assert forecast.low_energy_j <= energy_j + 9 * steps_so_far <= forecast.high_energy_j
    assert forecast.duration_s == pytest.approx(forecast.energy_j / 100)
