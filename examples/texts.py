"""Text as bytes, cut into sequences."""

import sysconfig
from collections.abc import Sequence
from pathlib import Path

import numpy as np

Data = dict[str, np.ndarray]
# No byte has this value. It starts each sequence, and fills what is left of a short one.
BOUNDARY = 256


def standard_library(folder: str | None = None) -> list[Path]:
    """The top-level modules of a Python's standard library, by default this one's: about 4.5 MB."""
    return sorted(Path(folder or sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


def read_documents(paths: Sequence[Path]) -> list[bytes]:
    """The bytes of each file, and of each file under each folder, apart from hidden ones."""
    files = []
    for path in paths:
        found = sorted(path.rglob("*")) if path.is_dir() else []
        shown = (p for p in found if not any(n[0] == "." for n in p.relative_to(path).parts))
        files += [file for file in shown if file.is_file()] if path.is_dir() else [path]
    documents = [content for file in files if (content := file.read_bytes())]
    if not documents:
        raise ValueError(f"There is no text in {', '.join(map(str, paths))}.")
    return documents


def sequences(documents: Sequence[bytes], length: int) -> Data:
    """Rows of `inputs`, `targets` and `mask`. A row ends with its document, and is then padded."""
    padded = [
        np.pad(
            np.frombuffer(text, np.uint8).astype(np.int16),
            (0, -len(text) % length),
            constant_values=BOUNDARY,
        )
        for text in documents
    ]
    targets = np.concatenate(padded).reshape(-1, length)
    inputs = np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=BOUNDARY)
    return {"inputs": inputs, "targets": targets, "mask": targets != BOUNDARY}
