import logging
import traceback
from pathlib import Path

import pytest

import e2am_track as e2am
from e2am_track.backends import notifier
from e2am_track.backends import webhook as posting
from e2am_track.run import courier
from tests.backends.driving import command, settle
from tests.backends.services import Webhook
from tests.servers import free_port, wait_until
from tests.workloads import burn

QUIET = {"reports": False, "silent": True}


@pytest.fixture(params=["SlackSink", "DiscordSink"])
def Sink(request):
    return getattr(e2am, request.param)


def run_one(sinks, name="trial", error=None, accuracy=0.5, **settings):
    run = e2am.monitor(run_name=name, sinks=sinks, **QUIET | settings).start()
    run.log({"val_accuracy": accuracy})
    run.finish(error=error)
    return run


def strings(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)
    elif isinstance(value, str):
        yield value


@pytest.mark.parametrize(
    ("error", "words"),
    [(None, "completed"), (MemoryError("out of it"), "MemoryError: out of it"), (KeyboardInterrupt(), "interrupted")],
)
def test_one_message_says_how_it_ended(Sink, webhook, error, words):
    run = run_one([Sink(webhook.url)], "resnet", error, country="FR")
    (said,) = webhook.texts
    for expected in ("resnet", words, "Duration", "Wh (", "CO2e (France)", "accuracy 0.5", "Green Score"):
        assert expected in said
    assert [image[:4] for image in webhook.images] == [b"\x89PNG"] * (Sink is e2am.DiscordSink)
    assert not list(run.run_dir.glob("journal/*.json"))


def test_it_links_to_a_tracker_run_that_was_made_a_moment_ago(Sink, webhook, mlflow_server, monkeypatch):
    monkeypatch.setattr("e2am_track.run.outbox._LINK_WAIT_S", 60)
    run = run_one([Sink(webhook.url), e2am.MLflowSink(mlflow_server.uri)])
    assert run.outbox.sinks[1].link.startswith(f"{mlflow_server.uri}/#/experiments/0/runs/")
    assert run.outbox.sinks[1].link in webhook.texts[0]


def test_mentions_are_defused_and_limits_kept(webhook):
    hostile = "<!channel> <@U1> @everyone [a](https://x.test) ``` *_" + "😀&" * 3000
    for sink in (e2am.SlackSink(webhook.url), e2am.DiscordSink(webhook.url + "?thread_id=7")):
        run_one([sink], hostile, ValueError(hostile), project=hostile)
    slack, discord = webhook.posted

    assert not any("<!" in text or "<@" in text for text in strings(slack))
    assert "@everyone" not in slack["text"] and len(slack["text"]) < 4000
    assert len(slack["blocks"][0]["text"]["text"].encode("utf-16-le")) <= 2 * 150
    assert all(field["verbatim"] and len(field["text"]) <= 2000 for field in slack["blocks"][1]["fields"])
    (embed,) = discord["embeds"]
    assert discord["allowed_mentions"] == {"parse": []} and webhook.requests[1][2].endswith("?thread_id=7&wait=true")
    assert len(embed["title"].encode("utf-16-le")) <= 2 * 256 and "[a](" not in embed["title"]
    assert embed["description"].count("```") == 2 and sum(map(len, strings(embed))) <= 6000


def test_a_sweep_posts_a_handful_and_tells_of_failures_and_its_end(Sink, webhook):
    sink = Sink(webhook.url)
    runs = [
        run_one([sink], f"trial-{n}", ValueError(f"diverged at {n}") if n % 50 == 49 else None, n % 120 / 200)
        for n in range(200)
    ]
    assert len(webhook.posted) == 5 and "diverged at 49" in webhook.texts[3]
    courier.wait_at_exit()
    assert len(webhook.posted) == 6
    for expected in ("195 more runs: 193 completed, 2 failed", "diverged at 149", "trial-119", "trial-199 failed"):
        assert expected in webhook.texts[-1]
    held_j = sum(run.result.energy_j for n, run in enumerate(runs) if n not in (0, 1, 2, 49, 99))
    assert e2am.text.energy(held_j) in webhook.texts[-1]


def test_the_digest_comes_once_a_sweep_has_gone_quiet(webhook, monkeypatch):
    for n in range(4):
        run_one([e2am.SlackSink(webhook.url)], f"trial-{n}")
    assert len(webhook.posted) == 3
    monkeypatch.setattr(notifier, "_QUIET_S", 0)
    settle()
    assert "trial-3 completed" in webhook.texts[3] and "Green Score" in webhook.texts[3]


def test_the_variable_turns_it_on_and_trials_go_into_their_parents_message(webhook, monkeypatch):
    monkeypatch.setenv("E2AM_SLACK_WEBHOOK", f" {webhook.url}\r\n")
    with e2am.monitor(run_name="sweep", **QUIET):
        for n in range(10):
            run_one(None, f"trial-{n}", RuntimeError("NaN loss") if n == 4 else None)
    courier.wait_at_exit()
    (said,) = webhook.texts
    assert "sweep completed" in said and "9 completed, 1 failed" in said and "trial-4 failed: RuntimeError" in said


def test_budget_news_does_not_wait_for_the_end(Sink, webhook):
    with e2am.monitor(sinks=[Sink(webhook.url)], budget_wh=1e-7, on_budget="warn", **QUIET):
        wait_until(lambda: burn(0.01) or webhook.posted)
    assert "has reached its budget" in webhook.texts[0] and "completed" in webhook.texts[1]
    assert len(webhook.posted) == 2


def test_429_and_500_are_retried_when_allowed_and_posted_once(Sink, webhook):
    webhook.script += [(429, {"Retry-After": "0.7"}), 500]
    run_one([Sink(webhook.url)])
    assert len(webhook.posted) == 1 and len(webhook.requests) == 3
    assert webhook.requests[1][0] - webhook.requests[0][0] >= 0.7


def test_a_failed_digest_is_retried_without_doubling_anything(webhook):
    for _ in range(5):
        run_one([e2am.SlackSink(webhook.url)])
    webhook.script.append(503)
    courier.wait_at_exit()
    assert len(webhook.posted) == 4 and "2 more runs: 2 completed" in webhook.texts[-1]


def test_a_message_that_may_have_arrived_is_not_sent_again(webhook, monkeypatch, caplog):
    monkeypatch.setattr(posting, "_TIMEOUT_S", 0.3)
    webhook.script.append("hang")
    run_one([e2am.SlackSink(webhook.url)])
    settle()
    assert len(wait_until(lambda: webhook.requests)) == 1 and "not sent again" in caplog.text


@pytest.mark.parametrize("status", [302, 307, 404, 410])
def test_a_redirect_or_a_dead_hook_is_not_tried_again(webhook, status, caplog):
    elsewhere = Webhook()
    webhook.script.append((status, {"Location": elsewhere.url}))
    for _ in range(2):
        run_one([e2am.SlackSink(webhook.url)])
    elsewhere.close()
    assert (len(webhook.requests), elsewhere.requests) == (1, []) and f"HTTP {status}" in caplog.text


@pytest.mark.parametrize(
    "url",
    ["http://hooks.test/{}", "hooks.test/{}", "https://hooks.test/a {}", "https://[{}", "https://h:{}/", "file:///{}"],
)
def test_a_bad_address_is_refused_without_being_shown(Sink, url):
    address = url.format("hush" * 2)
    with pytest.raises(ValueError, match="https://") as raised:
        Sink(address)
    assert "hushhush" not in "".join(traceback.format_exception(raised.value))
    with pytest.raises(ValueError, match=f"E2AM_{Sink.name.upper()}_WEBHOOK"):
        Sink()


def test_the_address_appears_nowhere_and_sync_sends_no_stale_news(Sink, webhook, caplog, capsys, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(f"E2AM_{Sink.name.upper()}_WEBHOOK", webhook.url)
    webhook.script.append(500)
    unreachable = Sink(f"http://127.0.0.1:{free_port()}/{webhook.secret}")
    run_one(["tensorboard"], reports=True, silent=False)
    monkeypatch.setattr(courier, "WAIT_S", 0.3)
    run_one([unreachable])
    courier.wait_at_exit()

    said = command("sync") + command("sync", "--sink", Sink.name, returncode=2)
    assert len(webhook.posted) == 1 and "stale" in said and "may not have heard" in caplog.text
    shown = [said, caplog.text, *capsys.readouterr(), repr(unreachable), repr(vars(unreachable))]
    assert not [text for text in shown if webhook.secret in text]
    assert not [path for path in Path().rglob("*") if path.is_file() and webhook.secret.encode() in path.read_bytes()]
