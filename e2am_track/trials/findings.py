"""What `--measure` found, as data and as text."""

from typing import Any

from e2am_track import text
from e2am_track.config import Settings
from e2am_track.records.folder import config_yaml
from e2am_track.reports.terminal import format_table
from e2am_track.trials.changes import NUMERICS, OPTIMISATION, ROUNDING
from e2am_track.trials.measure import Findings, Outcome
from e2am_track.trials.windows import rate

_CAUTIONS = {
    OPTIMISATION: "alters the optimisation: fewer, larger steps may need another learning rate",
    NUMERICS: "alters the numerics: check the final quality",
    ROUNDING: "alters rounding in the last digits",
}


def as_data(findings: Findings, run_settings: Settings) -> dict[str, Any]:
    base, best, epochs = findings.outcomes[0], (findings.winners() or findings.outcomes)[0], findings.settings.epochs
    base_j, best_j = base.full_run_j(epochs), best.full_run_j(epochs)
    given = {
        name: value
        for settings in (run_settings, findings.settings)
        for name, value in vars(settings).items()
        if value != getattr(type(settings), name)
    }
    return {
        **{name: base.replies[0][name] for name in ("device", "measured_share", "shared")},
        "epochs": epochs,
        "trials": [_row(findings, outcome) for outcome in findings.outcomes],
        "best": best.change.name,
        "alters": list(best.change.alters),
        "saving": findings.saving(best),
        "full_run_wh": base_j and base_j / 3600,
        "saved_wh": (base_j - best_j) / 3600 if base_j and best_j else None,
        "config": given | {"epochs": epochs} | best.change.settings,
    }


def _row(findings: Findings, outcome: Outcome) -> dict[str, Any]:
    change = outcome.change
    row = {"name": change.name, "kind": change.kind, "settings": change.settings, "alters": list(change.alters)}
    if outcome.error:
        return row | {"error": text.without_secrets(outcome.error)}
    return row | {
        "error": None,
        "energy_per_sample_j": outcome.per_sample_j.mean,
        "energy_per_sample_spread_j": outcome.per_sample_j.spread,
        "samples_per_s": 1 / rate(outcome.windows, of="duration_s").mean,
        "peak_memory_bytes": max(reply["peak_memory_bytes"] for reply in outcome.replies),
        "start_up_j": outcome.start_up_j,
        "saving": findings.saving(outcome),
    }


def as_text(data: dict[str, Any]) -> str:
    rows = [["Change", "Energy per sample", "Samples/s", "Peak memory", "Start-up", "Saving", "Alters"]]
    for trial in data["trials"]:
        if trial["error"]:
            rows.append([trial["name"], "failed", *[""] * 5])
            continue
        spread = trial["energy_per_sample_spread_j"] / (trial["energy_per_sample_j"] or 1)
        rows.append(
            [
                trial["name"],
                f"{text.si(trial['energy_per_sample_j'], 'J')} ± {spread:.0%}",
                text.number(trial["samples_per_s"]),
                text.si(trial["peak_memory_bytes"], "B"),
                text.si(trial["start_up_j"], "J"),
                f"{trial['saving']:.0%}" if trial["saving"] else "",
                ", ".join(trial["alters"]),
            ]
        )
    lines = [format_table(rows, right=range(1, 6)), ""]
    lines += [text.printable(f"{trial['name']}: {trial['error']}")[:200] for trial in data["trials"] if trial["error"]]
    run = f"the full run of {data['epochs']} epoch{'s' * (data['epochs'] > 1)}"
    scope = (
        f"{run}, net of start-up and compiling" if data["full_run_wh"] else "each sample, as the loader has no length"
    )
    lines.append(
        f"Energy on {data['device']} is {text.basis(data['measured_share'], data['shared'])}. Savings are for {scope}."
    )
    if not data["saving"]:
        return "\n".join([*lines, "", "No change saves more than the noise between trials."])
    amount = (
        f" ({text.energy(data['saved_wh'] * 3600)} of {text.energy(data['full_run_wh'] * 3600)})"
        if data["saved_wh"]
        else ""
    )
    lines += ["", f"Best: {data['best']}, which saves {data['saving']:.0%}{amount}."]
    lines += [f"  It {_CAUTIONS[kind]}." for kind in data["alters"]]
    return "\n".join([*lines, "", "# For e2am train --config", config_yaml(data["config"]).rstrip()])
