"""Every example, and every Python block in the manual, runs as it stands."""

import re
from pathlib import Path

import pytest

import e2am_track as e2am

ROOT = Path(__file__).parents[1]
SWEEPS = ("optuna_sweep.py", "ray_tune_sweep.py")
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py") if path.name not in SWEEPS)
PAGES = {
    path.name: "\n".join(blocks)
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.fixture
def example(script):
    def run(name, **options):
        done = script((ROOT / "examples" / name).read_text(encoding="utf-8"), timeout_s=600, **options)
        assert not re.search("e2am: (cannot|.* failed \\()", done.stderr), done.stderr
        return e2am.load("results")

    return run


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_leaves_a_completed_run(example, name):
    runs = example(name)
    assert runs and all(run.status == "completed" and run.energy_j > 0 for run in runs)


def sweep_and_trials(runs):
    (sweep,) = (run for run in runs if run.parent_id is None)
    trials = [run for run in runs if run is not sweep]
    assert {trial.parent_id for trial in trials} == {sweep.run_id}
    assert 0 < sum(trial.energy_j for trial in trials) < sweep.energy_j
    return sweep, trials


def test_an_optuna_sweep_adds_up_with_its_pruned_trials(example):
    sweep, trials = sweep_and_trials(example("optuna_sweep.py"))
    assert len(trials) == 6 and {trial.status for trial in trials} == {"completed", "stopped"}
    assert sweep.samples == sum(trial.samples for trial in trials)


def test_a_ray_tune_sweep_adds_up(example, tmp_path):
    # Without this file Ray asks cloud metadata services where it runs, and without the variable it leaves loopback.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    offline = {"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    assert len(sweep_and_trials(example("ray_tune_sweep.py", env=offline))[1]) == 3


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs(script, page):
    assert "Traceback" not in script(PAGES[page]).stderr


def test_links_between_pages_lead_somewhere():
    for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
