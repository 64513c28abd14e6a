"""Notifications through a Discord webhook."""

import json
import os
import re
from typing import Any

from e2am_track.backends.messages import Message, clip, web_address
from e2am_track.backends.notifier import Notifier
from e2am_track.safety import guarded

_COLOURS = {"good": 0x009E73, "warning": 0xE69F00, "bad": 0xD55E00}
_CHART = "overview.png"


class DiscordSink(Notifier):
    """Posts a message with the overview chart when a run ends. `url` defaults to E2AM_DISCORD_WEBHOOK."""

    name = "discord"
    query = "wait=true"  # without it, Discord reports success for a message that it has not saved

    def encode(self, message: Message) -> tuple[bytes, str]:
        # These limits keep the embed within Discord's 6,000 characters in all.
        lines = [_link(name, link) for name, link in list(message.links.items())[:3]]
        if message.details:
            lines.insert(0, "```\n" + clip(message.details.replace("`", "'"), 1800) + "\n```")
        embed: dict[str, Any] = {
            "title": clip(_escaped(message.title), 256),
            "color": _COLOURS[message.tone],
            "description": "\n".join(lines),
            "fields": [{"name": k, "value": clip(_escaped(v), 200), "inline": True} for k, v in message.fields.items()],
            "footer": {"text": clip(message.footer, 300)} if message.footer else None,
        }
        if chart := _chart(message):
            embed["image"] = {"url": f"attachment://{_CHART}"}
        embeds = [{name: value for name, value in embed.items() if value}]
        payload = json.dumps({"embeds": embeds, "allowed_mentions": {"parse": []}}).encode()
        return _with_chart(payload, chart) if chart else (payload, "application/json")


def _chart(message: Message) -> bytes | None:
    with guarded("drawing the overview chart"):
        if message.document is not None:
            from e2am_track.reports.plots import overview_png

            return overview_png(message.document)
    return None


def _with_chart(payload: bytes, chart: bytes) -> tuple[bytes, str]:
    boundary = os.urandom(16).hex()
    parts = (('"payload_json"', "application/json", payload), (f'"files[0]"; filename="{_CHART}"', "image/png", chart))
    head = "--{}\r\nContent-Disposition: form-data; name={}\r\nContent-Type: {}\r\n\r\n"
    body = b"".join(head.format(boundary, name, kind).encode() + data + b"\r\n" for name, kind, data in parts)
    return body + f"--{boundary}--\r\n".encode(), f"multipart/form-data; boundary={boundary}"


def _link(name: str, link: str) -> str:
    address = web_address(link)
    return f"[Open in {_escaped(name)}]({address})" if address else clip(_escaped(f"{name}: {link}"), 300)


def _escaped(words: str) -> str:
    return re.sub(r"[\\*_~`|<>\[\]]", r"\\\g<0>", words).replace("@", "@\u200b")
