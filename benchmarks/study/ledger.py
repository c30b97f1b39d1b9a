"""Finished runs, as rows of a CSV file, so that a stopped study loses only the run in hand."""

import contextlib
import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Ledger:
    """The file's first line names the columns. Several processes may add to it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def once(self, key: Record, run: Callable[[], Record]) -> Record:
        """What `run` gives, together with `key`. It runs only if that is not on record."""
        for record in self.records():
            if key.items() <= record.items():
                return record
        record = key | run()
        with self._path.open(newline="") as file:
            columns = next(csv.reader(file))
        with self._path.open("a", newline="") as file:
            csv.DictWriter(file, columns, lineterminator="\n").writerow(record)
        return record

    def records(self) -> list[Record]:
        with self._path.open(newline="") as file:
            return [{k: _value(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def _value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text
