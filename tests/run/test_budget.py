import time
from itertools import pairwise

import pytest

import e2am_track as e2am
from tests.fake_nvml import Card
from tests.workloads import local_runs, train

STEP_S, GPU_W = 0.01, 200


class News(e2am.Sink):
    def __init__(self):
        self.messages, self.keys = [], set()

    def write(self, points, summary):
        self.keys |= {point.key for point in points}

    def notify(self, message, summary):
        self.messages.append(message)


@pytest.fixture(autouse=True)
def steady_card(gpus):
    train(steps=1)  # so that no run here pays for torch's first calls
    gpus(Card("GPU-a", GPU_W))


def paced(steps):
    """Returns the longest step's time, as load on the machine can stretch one."""
    ends = [time.monotonic()]
    try:
        train(steps, each_step=lambda: (time.sleep(STEP_S), ends.append(time.monotonic())))
    finally:
        ends.append(time.monotonic())
        paced.longest_s = max(after - before for before, after in pairwise(ends))


@pytest.mark.parametrize(
    "budget", [{"budget_wh": 300 / 3600}, {"budget_co2_g": 0.1, "carbon_intensity_g_per_kwh": 1200}]
)
def test_a_plain_loop_stops_at_its_budget_between_readings(budget):
    news = News()
    with (
        pytest.raises(e2am.BudgetExceeded),
        e2am.monitor(reports=False, sinks=[news], total_steps=5000, **budget) as run,
    ):
        paced(5000)
    assert run.result.status == "stopped"
    assert 0.98 * 300 < run.result.energy_j < 1.05 * 300 + GPU_W * paced.longest_s
    assert ["on course" in message for message in news.messages] == [True, False]
    assert "e2am/forecast/energy_wh" in news.keys


def test_warn_only_notifies():
    news = News()
    with e2am.monitor(reports=False, sinks=[news], budget_wh=0.005, on_budget="warn") as run:
        paced(40)
    assert run.result.status == "completed" and len(news.messages) == 1 and "reached" in news.messages[0]


def test_under_autolog_and_without_an_optimizer():
    e2am.autolog(reports=False, budget_wh=0.01)
    with pytest.raises(e2am.BudgetExceeded):
        paced(5000)
    e2am.autolog(disable=True)
    with pytest.raises(e2am.BudgetExceeded), e2am.monitor(reports=False, budget_wh=0.01) as run:
        for _ in range(5000):
            time.sleep(STEP_S)
            run.count(samples=1)
    assert [run["status"] for run in local_runs()] == ["stopped", "stopped"]


def test_a_resumed_job_has_only_the_rest_of_its_budget(mlflow, script):
    with mlflow.start_run() as tracker_run:
        pass
    script(f"""
        import mlflow, time, e2am_track as e2am
        from tests.fake_nvml import Card, FakeNvml
        FakeNvml([Card("GPU-a", 2000)]).install()
        with mlflow.start_run(run_id="{tracker_run.info.run_id}"), e2am.monitor(reports=False):
            time.sleep(1)
    """)
    budget_j = local_runs()[0]["energy_j"] + 400
    e2am.autolog(reports=False, budget_wh=budget_j / 3600)
    with pytest.raises(e2am.BudgetExceeded), mlflow.start_run(run_id=tracker_run.info.run_id):
        paced(5000)
    assert local_runs()[1]["energy_j"] == pytest.approx(400, rel=0.25)


def test_autologs_budget_holds_for_a_block_and_an_outer_one_for_a_nested_loop():
    e2am.autolog(reports=False, budget_wh=0.01)
    with e2am.monitor() as outer, e2am.monitor() as inner:
        with pytest.raises(e2am.BudgetExceeded):
            for _ in range(1000):
                time.sleep(STEP_S)
                inner.log({"loss": 1.0})
        inner.log({"val_acc": 0.9})
    assert (outer.result.status, inner.result.status, inner.result.quality) == ("stopped", "stopped", 0.9)
