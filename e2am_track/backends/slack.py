"""Notifications through a Slack incoming webhook."""

import json
from typing import Any

from e2am_track.backends.messages import Message, clip, web_address
from e2am_track.backends.notifier import Notifier

_SIGNS = {"good": "✅", "warning": "⚠️", "bad": "❌"}


class SlackSink(Notifier):
    """Posts a message when a run ends. `url` defaults to E2AM_SLACK_WEBHOOK."""

    name = "slack"

    def encode(self, message: Message) -> tuple[bytes, str]:
        title = clip(f"{_SIGNS[message.tone]} {message.title}", 150)
        blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain(title, 150)}]
        if message.fields:
            fields = [_marked(f"*{name}*\n{_escaped(value)}") for name, value in message.fields.items()]
            blocks.append({"type": "section", "fields": fields})
        if message.details:
            code = {"type": "rich_text_preformatted", "elements": [{"type": "text", "text": _inert(message.details)}]}
            blocks.append({"type": "rich_text", "elements": [code]})
        context = [_link(name, link) for name, link in list(message.links.items())[:5]]
        if context := context + [_plain(message.footer, 300)] * bool(message.footer):
            blocks.append({"type": "context", "elements": context})
        preview = " · ".join([title, *list(message.fields.values())[:3]])
        return json.dumps({"text": _escaped(preview), "blocks": blocks}).encode(), "application/json"


def _link(name: str, link: str) -> dict[str, Any]:
    if (address := web_address(link)) is None:
        return _plain(f"{name}: {link}", 300)
    return _marked(f"<{address.replace('&', '&amp;')}|Open in {_escaped(name)}>")


def _plain(words: str, limit: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": clip(_inert(words), limit), "emoji": False}


def _marked(markup: str) -> dict[str, Any]:
    return {"type": "mrkdwn", "text": markup, "verbatim": True}  # which turns off the search for bare @mentions


def _inert(words: str) -> str:
    """Plain text is not parsed, but compatible services and bridges may pass it on as markup."""
    return words.replace("<!", "<\u200b!").replace("<@", "<\u200b@")


def _escaped(words: str) -> str:
    return words.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("@", "@\u200b")
