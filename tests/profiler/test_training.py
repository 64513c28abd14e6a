"""Whole loops, as people write them."""

import contextlib
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from e2am_track.profiler.seen import Seen
from tests.profiler.support import (
    BACKWARD,
    FIRST,
    FORWARD,
    SECOND,
    WEIGHTS,
    Calling,
    batch,
    counting,
    llama,
    mlp,
    model_flops,
    sgd,
    train,
    unfused,
)


def test_a_plain_loop_with_a_short_last_batch_and_validation():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with counting() as tally:
        for epoch in range(4):
            train(model.train(), optimizer, [6] * 9 + [2])
            with torch.no_grad() if epoch % 2 else contextlib.nullcontext():  # people forget it
                for _ in range(3):
                    F.cross_entropy(model.eval()(torch.randn(10, 12)), torch.randint(5, (10,)))
    totals, samples = tally.totals(), 4 * 56
    parts = {
        "forward": (samples + 120) * FORWARD,
        "backward": samples * BACKWARD,
        "loss_forward": samples * (4 * 5 + 1),
        "loss_backward": samples * (4 * 5 + 1),
        "optimizer": 40 * 14 * WEIGHTS,
    }
    assert totals == {
        "steps": 40,
        "samples": samples,
        **{f"{part}_flops": flops for part, flops in parts.items()},
        **{f"{part}_bops": 32 * flops for part, flops in parts.items()},
        "flops": sum(parts.values()),
        "bops": 32 * sum(parts.values()),
    }
    assert tally.details() == {
        "model": "Sequential", "loss": "CrossEntropyLoss", "optimizer": "AdamW", "device": "cpu", "precision": "fp32",
        "parameters": WEIGHTS, "trainable_parameters": WEIGHTS, "batch_size": 6, "flops_label": "counted",
        "compiled": False, "checkpointing": False, "quantised": False, "fused_optimizer": False,
    }  # fmt: skip


class Pieces(nn.Module):
    """Has no forward, like many Lightning modules."""

    def __init__(self):
        super().__init__()
        self.first, _, self.second = mlp()

    def logits(self, data):
        return self.second(F.relu(self.first(data)))


def test_the_way_a_loop_is_written_does_not_change_its_totals():
    def totals(model, loss_of, watched=None):
        optimizer = sgd(model)
        with counting(watched) as tally:
            for _ in range(5):
                loss_of(*batch()).backward()
                optimizer.step()
        return tally.totals(), tally.details()["parameters"]

    model, pieces, criterion = mlp(), Pieces(), nn.CrossEntropyLoss()
    with_loss = Calling(model, lambda inner, data, labels: F.cross_entropy(inner(data), labels))
    expected = totals(model, lambda data, labels: F.cross_entropy(model(data), labels))
    assert expected[0]["samples"] == 30
    assert totals(model, lambda data, labels: criterion(model(data), labels) / 4, model) == expected
    assert totals(model, lambda data, labels: criterion(model.forward(data), labels)) == expected
    assert totals(model, with_loss) == expected
    assert totals(pieces, lambda data, labels: criterion(pieces.logits(data), labels)) == expected
    assert totals(pieces, lambda data, labels: criterion(pieces.logits(data), labels), pieces) == expected


def test_accumulation_in_each_order():
    model = mlp()
    with counting() as tally:
        for sizes in ([6, 3], [2, 5], [6, 3], [4, 4]):
            for loss in [model(batch(size)[0]).sum() for size in sizes]:
                loss.backward()
            for loss in [model(batch(size)[0]).sum() for size in sizes][::-1]:
                loss.backward()
            sum(model(batch(size)[0]).sum() for size in sizes).backward()
    assert tally.totals()["samples"] == 99
    assert model_flops(tally) == (99 * FORWARD, 99 * BACKWARD)


def test_layers_unfrozen_and_replaced_in_mid_run():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = sgd(model)
    with counting() as tally:
        train(model, optimizer, [1] * 20)
        assert tally.details()["trainable_parameters"] == 105
        model.requires_grad_(True)
        train(model, optimizer, [1] * 20)
        assert tally.details()["trainable_parameters"] == WEIGHTS
        assert model_flops(tally) == (40 * FORWARD, 20 * (SECOND + BACKWARD))
        assert tally.totals()["optimizer_flops"] == 2 * 20 * (105 + WEIGHTS)
        model[2] = nn.Linear(20, 10)
        train(model, optimizer, [1] * 20)
    assert model_flops(tally) == (60 * FORWARD + 20 * SECOND, 20 * (3 * SECOND + 2 * BACKWARD))
    assert tally.details()["flops_label"] == "counted"


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_checkpointing(reentrant, inside):
    def run(block, data):
        return checkpoint(block, data, use_reentrant=reentrant)

    block = mlp().append(nn.Tanh())
    model = Calling(block, run) if inside else lambda data: run(block, data)
    with counting() as tally:
        for size in (2, 2, 3, 2, 3, 3):
            model(torch.randn(size, 12, requires_grad=True)).sum().backward()
    assert model_flops(tally) == (15 * FORWARD, 15 * 3 * FORWARD)
    assert (tally.totals()["samples"], tally.details()["checkpointing"]) == (15, True)
    assert tally.details()["flops_label"] == "counted"


def test_a_gan_with_a_gradient_penalty():
    generator, critic = nn.Linear(3, 12), mlp()
    optimizers = sgd(critic), sgd(generator)

    def play():
        for _ in range(12):
            real = torch.randn(4, 12, requires_grad=True) * 0.5
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            slope.square().mean().backward()
            fake = generator(torch.randn(4, 3))
            critic(fake.detach()).mean().backward()
            optimizers[0].step()
            critic(fake).mean().backward()
            optimizers[1].step()

    with unfused() as truth:
        play()
    with counting() as tally:
        play()
    assert sum(model_flops(tally)) == truth.get_total_flops()
    assert model_flops(tally)[0] == 48 * (3 * FORWARD + 2 * 3 * 12)
    assert (tally.steps, tally.details()["parameters"]) == (24, WEIGHTS + 48)
    assert tally.details()["flops_label"] == "counted"


def test_products_outside_any_module():
    left, right, head = mlp(), mlp(), nn.Parameter(torch.randn(7, 5))
    with counting() as tally:
        for _ in range(4):
            F.cross_entropy(left(batch()[0]) @ right(batch()[0]).T, torch.arange(6)).backward()
    assert model_flops(tally) == (48 * FORWARD, 48 * BACKWARD)
    assert tally.totals()["loss_forward_flops"] == 4 * (2 * 6 * 5 * 6 + 4 * 36 + 6)
    assert tally.totals()["samples"] == 24

    with counting() as tally:
        for _ in range(4):
            F.linear(left(batch()[0]), head).sum().backward()
        assert model_flops(tally) == (24 * (FORWARD + 70), 24 * (BACKWARD + 140))
        assert tally.details()["flops_label"] == "counted"
        with torch.no_grad():
            F.linear(left.eval()(batch()[0]), head)
        assert tally.details()["flops_label"] == "partial"


def test_a_hand_written_recurrence_counts_its_samples_once():
    cell = nn.GRUCell(3, 4)

    def play():
        for length in (5, 5, 8, 5, 8):
            state = torch.zeros(2, 4)
            for data in torch.randn(length, 2, 3):
                state = cell(data, state)
            state.sum().backward()

    with unfused() as truth:
        play()
    with counting() as tally:
        play()
    assert (sum(model_flops(tally)), tally.totals()["samples"]) == (truth.get_total_flops(), 10)


def test_samples_of_sequence_first_models():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 4)

        def forward(self, ids):
            return self.lstm(self.embed(ids))[0]

    for model, data in (
        (Tagger(), torch.ones(7, 3).long()),
        (Calling(nn.GRU(4, 4), lambda m, x: m(x)[0]), torch.ones(7, 3, 4)),
    ):
        with counting() as tally:
            for _ in range(4):
                model(data).sum().backward()
        assert tally.totals()["samples"] == 12


def test_many_lengths_are_fitted_from_a_few(monkeypatch):
    model, lengths, taught = llama(), random.Random(0).sample(range(4, 200), 120), []
    teach = Seen.teach
    monkeypatch.setattr(Seen, "teach", lambda *args: taught.append(1) or teach(*args))
    forward = tokens = 0
    with counting() as tally:
        for index, length in enumerate(lengths):
            rows = 1 if index % 40 == 39 else 2
            ids, mask = torch.ones(rows, length).long(), torch.ones(rows, length).long()
            mask[0, -2:] = 0
            model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
            forward += 2 * rows * length * (3 * 16 * 16 + 3 * 16 * 32 + 16 * 50 + 2 * length * 16)
            tokens += rows * length - 2
    assert model_flops(tally) == pytest.approx((forward, 2 * forward), rel=1e-4)
    assert (tally.totals()["tokens"], tally.details()["flops_label"]) == (tokens, "extrapolated")
    assert len(taught) < 15


@pytest.mark.parametrize("cache", [True, False])
def test_generate(cache):
    model = llama().eval()

    def generate():
        model.generate(torch.ones(2, 5).long(), min_new_tokens=20, max_new_tokens=20, use_cache=cache, pad_token_id=0)

    with unfused() as truth:
        generate()
    with counting() as tally:
        generate()
    assert model_flops(tally) == (truth.get_total_flops(), 0)
    if cache:
        assert (tally.totals()["samples"], tally.totals()["tokens"]) == (2, 2 * (5 + 19))


def test_work_that_depends_on_the_data_is_sampled_and_labelled():
    torch.manual_seed(0)
    model, rows = Calling(mlp(), lambda inner, data: inner(data[data[:, 0] > 0])), 0
    with counting() as tally:
        for step in range(600):
            data = torch.randn(64, 12)
            rows += int((data[:, 0] > 0).sum())
            model(data).sum().backward()
            if step == 40:
                assert model_flops(tally) == (rows * FORWARD, rows * BACKWARD)
                assert tally.details()["flops_label"] == "counted"
    assert model_flops(tally) == pytest.approx((rows * FORWARD, rows * BACKWARD), rel=0.03)
    assert tally.details()["flops_label"] == "extrapolated"


def test_a_switch_that_no_argument_shows_is_noticed():
    deep = False
    model = Calling(mlp(), lambda inner, data: inner(data) if deep else inner[0](data))
    with counting() as tally:
        for step in range(400):
            deep = step >= 100
            model(batch(1)[0]).sum().backward()
    assert model_flops(tally) == pytest.approx((400 * FIRST + 300 * SECOND, 400 * FIRST + 600 * SECOND), rel=0.02)
    assert tally.details()["flops_label"] == "extrapolated"


def test_threads_and_lazy_layers():
    def work():
        model = nn.Sequential(nn.LazyLinear(20), nn.ReLU(), nn.LazyLinear(5))
        model(batch(1)[0]).sum().backward()
        train(model, sgd(model), [1] * 49)

    with counting() as tally:
        threads = [threading.Thread(target=work) for _ in range(3)]
        for each in threads:
            each.start()
        for each in threads:
            each.join()
    assert model_flops(tally) == (150 * FORWARD, 150 * BACKWARD)


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(mlp(), find_unused_parameters=True)
        with counting(model) as tally:
            train(model, sgd(model), [6] * 5)
    finally:
        torch.distributed.destroy_process_group()
    assert model_flops(tally) == (30 * FORWARD, 30 * BACKWARD)
    assert (tally.totals()["samples"], tally.details()["model"]) == (30, "Sequential")


def test_an_early_exit_at_inference_is_noticed():
    model = Calling(mlp(), lambda inner, data: inner(data) if data.sum() > 0 else inner[0](data)).eval()
    with counting() as tally, torch.no_grad():
        for sign in [1, 1, 1, -1, -1, 1, -1, 1, 1, -1]:
            model(torch.full((1, 12), float(sign)))
    assert model_flops(tally)[0] == pytest.approx(10 * FIRST + 6 * SECOND, rel=0.05)
