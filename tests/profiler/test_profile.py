import csv
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import e2am_track as e2am
from tests.profiler.support import BACKWARD, FIRST, FORWARD, SECOND, WEIGHTS, batch, counting, llama, mlp, train


def test_it_agrees_with_one_step_of_a_run():
    model, (data, labels) = mlp(), batch()
    optimizer = torch.optim.AdamW(model.parameters())
    with counting() as tally:
        report = e2am.profile(model, data, loss_fn=nn.CrossEntropyLoss(), target=labels, optimizer=optimizer)
        assert tally.totals() == {}
        train(model, optimizer, [6])
    totals = tally.totals()
    del totals["steps"]
    assert totals == {name: getattr(report, name) for name in totals}
    assert (report.macs, report.parameters) == (3 * FORWARD, WEIGHTS)
    assert [(each.name, each.forward_flops, each.backward_flops) for each in report.modules] == [
        ("0", 6 * FIRST, 6 * FIRST),
        ("2", 6 * SECOND, 12 * SECOND),
    ]
    for text in (
        "torch 2",
        "Sequential, fp32, on cpu",
        "AdamW",
        "6 × 12; 6 samples",
        "Loss backward",
        "4.08 k",
        "Linear",
    ):
        assert text in str(report)


def test_resnet_50_has_its_published_macs():
    from transformers import ResNetConfig, ResNetForImageClassification

    with torch.device("meta"):
        report = e2am.profile(
            ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval(), torch.empty(1, 3, 224, 224)
        )
    assert (round(report.macs / 1e9, 2), report.parameters, report.backward_flops) == (4.09, 25_557_032, 0)


def test_a_language_model_with_named_inputs_and_its_own_loss():
    ids, mask = torch.ones(2, 6).long(), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    report = e2am.profile(llama(), input_ids=ids, attention_mask=mask, labels=ids)
    assert (report.samples, report.tokens, report.loss) == (2, 10, "CrossEntropyLoss")
    assert report.backward_flops == 2 * report.forward_flops == sum(each.backward_flops for each in report.modules)


class Restless(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(4, 12, max_norm=0.1), nn.BatchNorm1d(12), mlp()
        self.calls, self.history, self.reentrant = 0, [], reentrant

    def forward(self, data):
        self.calls += 1
        self.history.append(random.random())
        hidden = nn.functional.dropout(self.norm(data.relu_() + self.embed(torch.tensor([1]))))
        return checkpoint(self.head, hidden, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_leaves_no_trace(reentrant):
    model, data = Restless(reentrant), batch()[0]
    waiting = model.norm(data.clone()).sum()
    model.norm.weight.grad = gradient = torch.ones(12)

    def state():
        tensors = [*model.state_dict().values(), data, torch.get_rng_state(), gradient]
        return [each.tolist() for each in tensors], random.getstate(), model.calls, list(model.history)

    before = state()
    assert e2am.profile(model, data).forward_flops == 6 * FORWARD
    assert state() == before
    assert [weight.grad for weight in model.parameters() if weight.grad is not None] == [gradient]
    pickle.dumps(model)
    waiting.backward()


@pytest.mark.filterwarnings("ignore")
def test_lazy_compiled_and_scripted_models():
    def never(*_):
        raise AssertionError("compiled")

    lazy = nn.Sequential(nn.LazyLinear(20), nn.ReLU(), nn.LazyLinear(5))
    for model in (
        lazy,
        torch.compile(mlp(), backend=never),
        nn.Sequential(torch.compile(mlp(), backend=never)),
        torch.jit.script(mlp()),
    ):
        report = e2am.profile(model, batch()[0])
        assert (report.forward_flops, report.backward_flops, report.parameters) == (6 * FORWARD, 6 * BACKWARD, WEIGHTS)
    assert lazy[0].has_uninitialized_params()


def test_names_stay_text_in_the_table_and_the_file(tmp_path):
    model = nn.Sequential()
    model.add_module("=cmd()\x1b[2J", nn.Linear(12, 20))
    report = e2am.profile(model, batch()[0])
    assert "\x1b" not in str(report)
    with report.to_csv(tmp_path / "new" / "compute.csv").open(newline="") as file:
        rows = {(row["module"], row["metric"]): row["value"] for row in csv.DictReader(file)}
    assert rows["", "forward_flops"] == rows["'=cmd() [2J", "forward_flops"] == str(6 * FIRST)
    assert rows["", "optimizer_flops"] == ""


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not str"):
        e2am.profile("model.pt", batch()[0])
    with pytest.raises(TypeError, match="example input"):
        e2am.profile(mlp())
    with pytest.raises(ValueError, match="loss_fn"):
        e2am.profile(mlp(), batch()[0], target=batch()[1])
