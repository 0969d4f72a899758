"""Put a record's text into Markdown so that it stays text. Only `code spans` keep their meaning."""

import re
from collections.abc import Sequence

from repro.records import Table

_SPECIAL = re.compile(
    r"[\\`*\[\]<>|~$&!#]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?![\d.])|(?<=^\d)[.)](?= )"
)


def inline(text: str) -> str:
    parts = re.split(r"(`[^`|]+`)(?!`)", " ".join(text.split()))
    for index in range(0, len(parts), 2):
        # The joiner keeps GitHub from notifying whoever has that name.
        parts[index] = _SPECIAL.sub(r"\\\g<0>", parts[index]).replace("@", "@\u2060")
    return "".join(parts)


def block(code: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def grid(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        # A number keeps its unit on the same line.
        tied = (re.sub(r"(?<=\d) (?=(?:[mµ]?s|[KMG]iB)\b)", "\xa0", inline(c)) for c in cells)
        return f"| {' | '.join(tied)} |"

    return "\n".join([line(columns), "|" + "---|" * len(columns), *map(line, rows)])


def table(one: Table) -> str:
    note = f"\n\n<sub>{inline(one.note)}</sub>" if one.note else ""
    return f"**{inline(one.title)}**\n\n{grid(one.columns, one.rows)}{note}"


def slug(text: str) -> str:
    """A file name from a title."""
    return "-".join(re.findall(r"[a-z0-9]+", text.lower())[:8])[:80] or "untitled"
