"""Tables as plain text."""

from collections.abc import Sequence


def table_text(lines: Sequence[Sequence[str]], alignment: str) -> str:
    """The cells in columns, each aligned as its `<` or `>` says."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = list(map("{}{}".format, alignment, widths))
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
