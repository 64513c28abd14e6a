"""The Trainer's scores against scikit-learn's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference
from torch import nn

from e2am_track.trainer.scores import Scores, metrics_from

sizes = {"seed": st.integers(0, 99), "rows": st.integers(2, 300), "batch_size": st.sampled_from([1, 7, 64])}


def scored(output, target, batch_size=7, task=None, loss_fn=None):
    scores = Scores(torch.device("cpu"), task, loss_fn)
    for outputs, targets in zip(output.split(batch_size), target.split(batch_size), strict=True):
        scores.add(outputs.mean(), outputs, targets, len(targets))
    found = metrics_from(scores.totals())
    assert found.pop("loss") == pytest.approx(float(output.mean()), abs=1e-5)
    return found


def classification(actual, predicted):
    macro = reference.precision_recall_fscore_support(actual, predicted, average="macro", zero_division=0)
    expected = dict(zip(("precision", "recall", "f1"), macro[:3], strict=True))
    return pytest.approx(expected | {"accuracy": reference.accuracy_score(actual, predicted)})


@given(classes=st.integers(2, 12), **sizes)
def test_classes(classes, seed, rows, batch_size):
    torch.manual_seed(seed)
    output, target = torch.randn(rows, classes), torch.randint(classes, (rows,))
    assert scored(output, target, batch_size) == classification(target, output.argmax(1))


@given(columns=st.integers(1, 3), **sizes)
def test_regression(columns, seed, rows, batch_size):
    torch.manual_seed(seed)
    target = torch.randn(rows, columns) + 1000
    output = target + torch.randn(rows, columns)
    pair = target.double(), output.double()
    expected = reference.mean_absolute_error(*pair), reference.root_mean_squared_error(*pair), reference.r2_score(*pair)
    scores = Scores(torch.device("cpu"), None, nn.MSELoss())
    for outputs, targets in zip(output.split(batch_size), target.split(batch_size), strict=True):
        scores.add(torch.zeros(()), outputs, targets.squeeze(1), len(targets))
    found = metrics_from(scores.totals())
    assert (found["mae"], found["rmse"], found["r2"]) == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_constant_target_earns_no_r2():
    assert scored(torch.rand(30), torch.full((30,), 0.1), task="regression")["r2"] == 0


@pytest.mark.parametrize("columns", [1, 4])
def test_binary_and_multilabel(columns):
    torch.manual_seed(0)
    logits, target = torch.randn(90, columns), torch.randint(2, (90, columns)).float()
    expected = classification(target.long(), (logits > 0).long())
    assert scored(logits, target, loss_fn=nn.BCEWithLogitsLoss()) == expected
    assert scored(logits.sigmoid(), target, loss_fn=nn.BCELoss()) == expected


@pytest.mark.parametrize("axis", [1, 2])
def test_ignored_positions_of_a_sequence_are_left_out(axis):
    torch.manual_seed(0)
    output, target = torch.randn(20, 5, 4), torch.randint(4, (20, 5))
    target[:, 3:] = -100
    kept = (target > 0).flatten()
    found = scored(output.movedim(2, axis), target, loss_fn=nn.CrossEntropyLoss(ignore_index=0))
    assert found == classification(target.flatten()[kept], output.argmax(2).flatten()[kept])


def test_soft_labels_are_scored_by_their_largest_share():
    torch.manual_seed(0)
    output, target = torch.randn(40, 3), torch.randn(40, 3).softmax(1)
    assert scored(output, target) == classification(target.argmax(1), output.argmax(1))


def test_no_accuracy_is_made_up_under_an_unknown_loss():
    assert scored(torch.randn(40, 3), torch.randn(40, 3), loss_fn=lambda output, target: output - target) == {}
