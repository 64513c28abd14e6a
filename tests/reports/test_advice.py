from dataclasses import replace

import pytest

from e2am_track.records.document import Phase, RunDocument, Summary
from e2am_track.reports.advice import BASES, advise, format_advice
from e2am_track.reports.page import render_page
from tests.reports.documents import brief, hostile, training


def by_name(document):
    return {each.name: each for each in advise(document)}


def with_compute(document, **compute):
    return replace(document, compute=document.compute | compute)


def test_early_stopping_is_replayed_with_what_it_gives_up():
    found = by_name(brief("run", 36_000, [0.5, 0.8, 0.9, 0.89, 0.89, 0.89, 0.89, 0.89, 0.901, 0.89]))["early_stopping"]
    assert "EarlyStopping(patience=3, min_delta=0)" in found.change
    assert "evaluation 6 of 10, giving up 0.1 points" in found.evidence
    assert found.at_stake_wh == pytest.approx(4)
    assert "100% of it measured" in found.stake()


def test_a_plateau_that_ends_in_a_gain_needs_more_patience():
    found = by_name(brief("run", 3600, [3, 2, 2, 2, 2, 2, 1, *[1.1] * 13], metric="val_loss"))["early_stopping"]
    assert "patience=5" in found.change
    assert "evaluation 12 of 20, giving up none" in found.evidence


def test_no_early_stop_for_a_run_still_improving_already_stopping_or_thinned():
    flat = brief("run", 3600, [0.9] * 20)
    assert by_name(flat).keys() == {"early_stopping"}
    assert not advise(replace(flat, settings={"early_stopping_patience": 10}))
    assert not advise(brief("run", 3600, [epoch / 30 for epoch in range(20)]))
    assert not advise(brief("run", 3600, [0.9] * 2000))


def test_an_estimate_is_never_called_measured():
    flat = brief("run", 3600, [0.9] * 20)
    (found,) = advise(replace(flat, summary=replace(flat.summary, measured_share=0.0)))
    assert "estimated" in found.stake()
    assert "measured" not in found.stake()


def test_a_starved_gpu_is_bounded_by_its_idle_time():
    starved = training(epochs=4, busy=40)
    assert "input_pipeline" not in by_name(training(epochs=4))
    assert by_name(starved)["input_pipeline"].at_stake_wh * 3600 / starved.summary.energy_j == pytest.approx(
        0.6, abs=0.05
    )


def test_heavy_validation_is_halved():
    document = replace(brief("run", 36_000), phases=[Phase("validation", 10, 40, 14_400)])
    assert by_name(document)["validation"].at_stake_wh == 2


@pytest.mark.parametrize(
    ("name", "already"),
    [
        ("mixed_precision", {"precision": "bf16 autocast"}),
        ("mixed_precision", {"device": "cpu"}),
        ("compile", {"compiled": True}),
    ],
)
def test_nothing_is_suggested_that_the_run_does_or_cannot_use(name, already):
    document = training(epochs=11)
    assert "unknown" in by_name(document)[name].stake()
    assert name not in by_name(with_compute(document, **already))


def test_memory_decides_between_larger_batches_and_checkpointing():
    roomy = training(epochs=2)
    full = replace(roomy, system={"gpu_memory_total_bytes": 12.5e9})
    either = {"batch_size", "checkpointing"}
    assert by_name(roomy).keys() & either == {"batch_size"}
    assert by_name(full).keys() & either == {"checkpointing"}
    assert not by_name(with_compute(full, checkpointing=True)).keys() & either


def test_inference_is_told_to_quantise_once():
    inference = with_compute(brief("serve", 3600, forward_flops=10**9), quantised=False)
    assert by_name(inference).keys() == {"quantisation"}
    assert not advise(with_compute(inference, quantised=True))


def test_firm_evidence_ranks_first_and_reaches_the_report():
    document = training(epochs=30, busy=40)
    found = advise(document)
    assert [each.name for each in found[:2]] == ["early_stopping", "input_pipeline"]
    assert [each.basis for each in found] == sorted((each.basis for each in found), key=BASES.index)
    assert found[0].title in render_page(document)


def test_printed_advice_is_plain_text():
    assert "\x1b" not in format_advice(hostile(), advise(hostile()))
    empty = RunDocument(Summary("id"))
    assert "Nothing" in format_advice(empty, advise(empty))
