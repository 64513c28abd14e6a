"""The counts reach a run's result, however the run was started."""

import json

from sklearn.linear_model import Ridge

import e2am_track as e2am
from e2am_track.records.document import COUNTS
from tests.profiler.support import BACKWARD, FORWARD, WEIGHTS, batch, mlp, sgd, train


def test_nested_monitors():
    model = mlp()
    with e2am.monitor(model=model, reports=False) as outer:
        train(model, sgd(model), [6] * 5)
        with e2am.monitor(reports=False) as inner:
            train(model, sgd(model), [6] * 5 + [2])
        with e2am.monitor(reports=False, log_flops=False) as quiet:
            train(model, sgd(model), [6])
    assert (quiet.result.steps, quiet.result.flops) == (1, None)
    for result, samples in ((outer.result, 68), (inner.result, 32)):
        assert (result.samples, result.parameters, result.flops_label) == (samples, WEIGHTS, "counted")
        assert (result.forward_flops, result.backward_flops) == (samples * FORWARD, samples * BACKWARD)


def test_the_trainer_counts_what_a_plain_loop_does():
    model, sizes = mlp(), [6, 6, 6, 2]
    with e2am.monitor(reports=False) as plain:
        train(model, sgd(model), sizes)
    trainer = e2am.Trainer(model, sgd(model), list(map(batch, sizes)), epochs=1, reports=False)
    trainer.fit()
    assert [getattr(trainer.run.result, name) for name in COUNTS] == [getattr(plain.result, name) for name in COUNTS]


def test_an_estimator():
    model, (data, labels) = Ridge(), batch(30)
    with e2am.monitor(model=model, reports=False) as run:
        model.fit(data.numpy(), labels.numpy()).predict(data.numpy())
    assert (run.result.samples, run.result.forward_flops, run.result.flops_label) == (30, 2 * 30 * 12, "estimated")


def test_autolog_before_torch_is_imported(script, tmp_path):
    script("""
        import sys
        import e2am_track as e2am

        e2am.autolog(reports=False)
        assert "torch" not in sys.modules and "numpy" not in sys.modules
        import torch

        model = torch.nn.Linear(12, 20)
        with torch.no_grad():
            model(torch.randn(6, 12))
        assert "torch._dynamo" not in sys.modules
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.randn(6, 12)).sum().backward()
            optimizer.step()
    """)
    (stored,) = [json.loads(path.read_text()) for path in tmp_path.rglob("metrics.json")]
    assert (stored["steps"], stored["samples"], stored["backward_flops"]) == (5, 30, 30 * 2 * 12 * 20)
    assert stored["compute"]["model"] == "Linear"
