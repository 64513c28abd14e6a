"""What a notification says, whichever service lays it out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from e2am_track import text
from e2am_track.records.document import RunDocument, Summary

BAD_ENDS = ("failed", "interrupted", "killed")
_LISTED = 5


@dataclass(frozen=True)
class Message:
    """All text is plain, and may be the user's."""

    title: str
    tone: str  # good, warning or bad
    fields: dict[str, str] = field(default_factory=dict)
    details: str = ""
    links: Mapping[str, str] = field(default_factory=dict)  # by tracker: a web address, or else words
    footer: str = ""
    document: RunDocument | None = None  # for a chart


@dataclass
class Digest:
    """Runs and news that get no message of their own."""

    statuses: Counter[str] = field(default_factory=Counter)
    energy_j: float = 0.0
    co2_g: float = 0.0
    best: Summary | None = None
    failures: list[str] = field(default_factory=list)
    news: list[str] = field(default_factory=list)
    last: Summary | None = None

    def add(self, summary: Summary) -> None:
        self.statuses[summary.status] += 1
        self.energy_j += summary.energy_j or 0.0
        self.co2_g += summary.co2_g or 0.0
        self.last = summary
        if summary.quality is not None and (self.best is None or summary.quality > (self.best.quality or 0.0)):
            self.best = summary
        if summary.status in BAD_ENDS:
            self.failures.append(f"{summary.run_name} {summary.status}{f': {summary.error}' * bool(summary.error)}")

    @property
    def counts(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.statuses.most_common())

    @property
    def lines(self) -> list[str]:
        return [*_some(self.failures), *_some(self.news)]


def run_message(document: RunDocument, links: Mapping[str, str], inside: Digest) -> Message:
    """`inside` has the runs that were part of this one, such as a sweep's trials."""
    s = document.summary
    share = s.measured_share
    basis = "estimated" if not share else "measured" if share > 0.995 else f"{text.percent(share)} measured"
    fields = {
        "Duration": text.duration(s.duration_s),
        "Energy": f"{text.energy(s.energy_j)} ({basis}{', partial' * s.partial})",
        "Carbon": f"{text.carbon(s.co2_g)} CO2e ({s.location})",
        "Cost": "" if s.cost is None else text.number(s.cost),
        "Quality": _quality(s),
        "Green Score": "" if s.green_score is None else text.number(s.green_score),
    }
    has_trials = inside.statuses.total() > 1
    if has_trials:
        fields |= {"Runs inside": inside.counts, "Best": _best(inside)}
    details = [s.error or "", *(inside.lines if has_trials or not s.error else ())]
    tone = "bad" if s.status in BAD_ENDS else "warning" if s.status == "stopped" or inside.failures else "good"
    title, footer = f"{clip(s.run_name, 100)} {s.status}", " · ".join(filter(None, (s.project, s.hardware)))
    return Message(title, tone, _known(fields), "\n".join(filter(None, details)), links, footer, document)


def news_message(news: str, summary: Summary, links: Mapping[str, str]) -> Message:
    fields = {"Duration": text.duration(summary.duration_s), "Energy": text.energy(summary.energy_j)}
    return Message(f"{clip(summary.run_name, 100)}: budget", "warning", fields, news, links, summary.project)


def digest_message(digest: Digest) -> Message:
    count, last = digest.statuses.total(), digest.last
    if last is None:
        return Message("More budget news", "warning", details="\n".join(digest.lines))
    fields = {
        "Energy": text.energy(digest.energy_j),
        "Carbon": f"{text.carbon(digest.co2_g)} CO2e",
        "Best": _best(digest),
        "Last": f"{last.run_name} {last.status}",
    }
    title, tone = f"{count} more run{'s' * (count > 1)}: {digest.counts}", "bad" if digest.failures else "good"
    return Message(title, tone, _known(fields), "\n".join(digest.lines), footer=last.project)


def clip(words: str, limit: int) -> str:
    """The services count UTF-16 units, of which an emoji has two."""
    units = words.encode("utf-16-le", errors="replace")
    return (units if len(units) <= 2 * limit else units[: 2 * limit - 2] + b"\x26\x20").decode("utf-16-le", "ignore")


def web_address(link: str) -> str | None:
    """The link, if it is one, with nothing in it that would end it early in either service's markup."""
    from urllib.parse import quote

    is_web = link.startswith(("http://", "https://")) and len(link) < 500
    return quote(link, safe=":/?#=&%+,;~", errors="replace") if is_web else None


def _quality(s: Summary) -> str:
    return "" if s.quality_value is None else f"{s.quality_metric} {s.quality_value:.4g}"


def _best(digest: Digest) -> str:
    return f"{digest.best.run_name}: {_quality(digest.best)}" if digest.best else ""


def _known(fields: dict[str, str]) -> dict[str, str]:
    return {name: clip(text.printable(value), 150) for name, value in fields.items() if value}


def _some(lines: list[str]) -> list[str]:
    listed = [clip(text.printable(line), 160) for line in lines[:_LISTED]]
    return listed + [f"and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)
