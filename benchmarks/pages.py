"""Writing measured results into the manual, between a section's two marks."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def write_section(page: Path, section: str, text: str) -> None:
    print(text)
    marks = f"<!-- {section} -->\n", f"<!-- end of {section} -->"
    before, after = re.split(f"(?s){marks[0]}.*?{marks[1]}", page.read_text("utf-8"))
    page.write_text(f"{before}{marks[0]}\n{text.strip()}\n\n{marks[1]}{after}", "utf-8")
