"""The finished runs: one small file each, so that a stopped study loses only the run in hand."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def once(self, key: Record, run: Callable[[], Record]) -> Record:
        """What `run` gives, together with `key`. It runs only if that is not on record."""
        name = "_".join(
            "".join(c for c in str(v) if c.isalnum() or c in ".-") for v in key.values()
        )
        path = self._folder / f"{name}.json"
        if not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(key | run()))
            partial.replace(path)
        return json.loads(path.read_text())

    def records(self) -> list[Record]:
        return [json.loads(path.read_text()) for path in sorted(self._folder.glob("*.json"))]
