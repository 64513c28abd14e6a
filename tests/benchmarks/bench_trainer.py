"""What the Trainer and the adapters add to a step of about 3 ms, and autolog to a tiny scikit-learn fit.

Variants take turns, and each round gives one difference; the table has the median of those. Time is the process's CPU
time, so that our threads count. A training's first steps, in which FLOPs are counted, are left out.
"""

import contextlib
import io
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings

import torch
from torch import nn

import e2am_track as e2am

ROUNDS, WARM_UP, STEPS = 15, 20, 100
QUIET = {"reports": False, "silent": True}


class Timed:
    """Batches that time the steps between them."""

    def __init__(self, shape=lambda x, y: (x, y)):
        self.batch = shape(torch.randn(128, 784), torch.randint(10, (128,)))

    def __len__(self):
        return WARM_UP + STEPS + 2

    def __iter__(self):
        moments = []
        for _ in range(len(self)):
            moments.append(time.process_time())
            if len(moments) == WARM_UP + STEPS + 1:
                self.step_s = (moments[-1] - moments[WARM_UP]) / STEPS
            yield self.batch


def network():
    return nn.Sequential(nn.Linear(784, 448), nn.ReLU(), nn.Linear(448, 256), nn.ReLU(), nn.Linear(256, 10))


def bare_loop():
    model, data = network(), Timed()
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return data.step_s


class Terminal(io.StringIO):
    def isatty(self):
        return True


def our_trainer():
    model, data = network(), Timed()
    options = {"budget_wh": 1000, "early_stopping_patience": 3, "sinks": ["tensorboard"], "reports": False}
    with contextlib.redirect_stderr(Terminal()):
        e2am.Trainer(model, torch.optim.Adam(model.parameters(), 1e-6), data, **options).fit()
    return data.step_s


def lightning():
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            self.log("train_loss", loss := nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-6)

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    pl.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(off, False)).fit(Model(), data := Timed())
    return data.step_s


def transformers():
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.net(x), labels)}

    data = Timed(lambda x, y: {"x": x, "labels": y})
    options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    trainer = Trainer(Model(), TrainingArguments("out", num_train_epochs=1, learning_rate=1e-6, **options))
    trainer.get_train_dataloader = lambda: data
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return data.step_s


def tiny_fits():
    from sklearn.preprocessing import StandardScaler

    rows, started_s = torch.randn(100, 10).numpy(), time.process_time()
    for _ in range(1000):
        StandardScaler().fit(rows)
    return (time.process_time() - started_s) / 1000


def autologged(work):
    def measured():
        e2am.autolog(**QUIET)
        try:
            return work()
        finally:
            e2am.autolog(disable=True)

    return measured


def monitored(work):
    return e2am.monitor(**QUIET)(work)


CASES = {
    "trainer": ("Trainer with everything on, against a bare loop", bare_loop, our_trainer),
    "lightning": ("Lightning under autolog, against Lightning alone", lightning, autologged(lightning)),
    "lightning-adapter": ("  of which the adapter (against `monitor`)", monitored(lightning), autologged(lightning)),
    "transformers": ("transformers under autolog, against it alone", transformers, autologged(transformers)),
    "transformers-adapter": ("  of which the adapter (against `monitor`)", monitored(transformers), autologged(transformers)),
    "sklearn": ("`StandardScaler().fit` on 100 rows, under autolog", tiny_fits, autologged(tiny_fits)),
}  # fmt: skip


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Case | Without | Added | Share | Middle half of the rounds |\n|---|---|---|---|---|")
    for label, without, measured in (CASES[name] for name in sys.argv[1:] or CASES):
        without(), measured()
        pairs = [(without(), measured()) if turn % 2 else (measured(), without())[::-1] for turn in range(ROUNDS)]
        base_s = statistics.median(before for before, _ in pairs)
        low, middle, high = statistics.quantiles(after / before - 1 for before, after in pairs)
        figures = f"{base_s * 1e3:.2f} ms | {middle * base_s * 1e6:.0f} µs | {middle:.1%} | {low:.1%} to {high:.1%}"
        print(f"| {label} | {figures} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
