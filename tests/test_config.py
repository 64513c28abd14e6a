from pathlib import Path

import pytest

import e2am_track as e2am
from e2am_track.config import MAX_CONFIG_BYTES, Settings, load_settings


def from_file(content, **arguments):
    Path("c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(Settings, {"config": "c.yaml", **arguments})


def test_arguments_beat_variables_and_variables_beat_the_file(monkeypatch):
    monkeypatch.setenv("E2AM_PUE", "1.2")
    monkeypatch.setenv("E2AM_PROJECT", "variable")
    settings = from_file("pue: 1.5\nproject: file\ninterval_s: 5e-1\nepochs: 3", project="argument")
    assert (settings.project, settings.pue, settings.interval_s) == ("argument", 1.2, 0.5)


def test_a_nearer_place_replaces_a_farther_one():
    assert from_file("carbon_intensity_g_per_kwh: 900", country="FR").grid().g_per_kwh < 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding):
    settings = from_file("# mine\r\nCountry: NO\r\nREPORTS: No\r\nrun-name: 007\r\nregion:\r\n".encode(encoding))
    assert (settings.grid().location, settings.reports, settings.run_name) == ("Norway", False, "007")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("contry: FR", "line 1.*'country'"), ("pue: 1,5", "pue in c.yaml must be a number"), ("- pue", "name: value"),
        ("pue: 1\npue: 2", "once"), ("pue: [", "Cannot read"), ("#" * (MAX_CONFIG_BYTES + 1), "limit"),
    ],
    ids=lambda value: value[:12],
)  # fmt: skip
def test_a_bad_file_is_named_with_its_fault(content, message):
    with pytest.raises(ValueError, match=message):
        from_file(content)


@pytest.mark.parametrize("call", [e2am.monitor, e2am.autolog])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"intervals": 1}, "'intervals'.*'interval_s'"), ({"pue": 0.5}, "at least 1"), ({"budget_wh": 0}, "above 0"),
        ({"interval_s": float("nan")}, "a number"), ({"on_budget": "halt"}, "stop, warn"),
        ({"country": "Frnce"}, "France"), ({"sinks": ["mlfow"]}, "'mlflow'"),
        ({"config": "absent.yaml"}, "absent.yaml"),
    ],
)  # fmt: skip
def test_a_bad_setting_is_an_error_at_the_call(call, arguments, message):
    with pytest.raises(ValueError, match=message):
        call(**arguments)


def test_a_misspelt_variable_is_an_error_but_a_foreign_one_is_not(monkeypatch):
    monkeypatch.setenv("E2AM_SOMETHING_ELSE", "1")
    assert load_settings(Settings, {}) == Settings()
    monkeypatch.setenv("E2AM_CONTRY", "FR")
    with pytest.raises(ValueError, match="E2AM_COUNTRY"):
        load_settings(Settings, {})


def test_a_runs_saved_config_gives_the_same_settings():
    with e2am.monitor("näme: x", "no", country="NO", budget_wh=1e-5, on_budget="warn", reports=False) as run:
        pass
    assert load_settings(Settings, {"config": run.run_dir / "config.yaml"}) == run.settings
