"""A run's README.md, which shows the PNGs beside it."""

import re
from collections.abc import Sequence

from e2am_track.reports.advice import Suggestion
from e2am_track.reports.content import Code, Part, Report, Table
from e2am_track.text import printable

# An underscore inside a word is not markup. The last three would start a link or a mention.
_MARKUP = re.compile(r"[\\`*\[\]#]|(?<![^\W_])_|_(?![^\W_])|[<>&|~$@]|:(?=//)|(?<=www)\.")


def render_readme(report: Report) -> str:
    headline = Table(
        [tile.label for tile in report.tiles], [[t.value for t in report.tiles], [t.note for t in report.tiles]]
    )
    blocks = [f"# {_escape(report.title)}", f"Project {_escape(report.subtitle)}", _table(headline)]
    blocks += (f"> {_escape(caution)}" for caution in report.cautions)
    for title, parts in report.sections.items():
        blocks += (f"## {title}", *map(_part, parts))
    return "\n\n".join(blocks) + "\n"


def _escape(words: str) -> str:
    """Backslashes where every Markdown dialect honours them, and character references elsewhere."""
    return _MARKUP.sub(lambda m: f"\\{m[0]}" if m[0] in "\\`*[]#_" else f"&#{ord(m[0])};", printable(words))


def _part(part: Part) -> str:
    if isinstance(part, str):
        return _escape(part)
    if isinstance(part, Code):
        return f"```yaml\n{part.yaml}\n```"
    if isinstance(part, Table):
        return _table(part)
    if isinstance(part, Suggestion):
        return f"**{part.title}.** {_escape(part.evidence)} {part.stake()} {part.change}"
    return "\n".join(f"![{chart.title}]({chart.name}.png)" for chart in part)


def _table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escape, cells))} |"

    header = table.header or ("Name", "Value")
    rule = "".join("|---:" if column in table.figures else "|---" for column in range(len(header))) + "|"
    return "\n".join((line(header), rule, *map(line, table.rows)))
