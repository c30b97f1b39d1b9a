"""Run the benchmarks one after another, and write their tables into docs/benchmarks.md."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SECTIONS = ["steps", "page_faults", "compiling", "training", "parallel", "traffic"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    for section in parser.parse_args().only:
        # A process each, because the number of simulated devices is fixed when JAX starts.
        command = [sys.executable, "-m", f"benchmarks.{section}", str(PAGE.parent)]
        text = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
        print(text)
        marks = f"<!-- {section} -->\n", f"<!-- end of {section} -->"
        before, after = re.split(f"(?s){marks[0]}.*?{marks[1]}", PAGE.read_text("utf-8"))
        PAGE.write_text(f"{before}{marks[0]}{text.strip()}\n\n{marks[1]}{after}", "utf-8")


if __name__ == "__main__":
    main()
