"""Small image data sets, as `{"image": floats, "label": integers}`."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Data = dict[str, np.ndarray]


def digits() -> tuple[Data, Data]:
    """scikit-learn's 1,797 handwritten 8x8 digits (UCI; Alpaydin and Kaynak), split 80 to 20."""
    source = load_digits()
    images, labels = source.images.astype(np.float32) / 16, source.target.astype(np.int32)
    parts = train_test_split(images, labels, test_size=0.2, stratify=labels, random_state=0)
    return {"image": parts[0], "label": parts[2]}, {"image": parts[1], "label": parts[3]}


def mnist_format(directory: Path) -> tuple[Data, Data]:
    """The training and test sets in a folder of MNIST-format files, gzipped or not."""

    def load(part: str) -> Data:
        images = _read_idx(_find(directory, part, "images"), rank=3)
        labels = _read_idx(_find(directory, part, "labels"), rank=1)
        if len(images) != len(labels):
            raise ValueError(f"{directory}: {len(images)} {part} images but {len(labels)} labels.")
        return {"image": images.astype(np.float32) / 255, "label": labels.astype(np.int32)}

    return load("train"), load("t10k")


def _find(directory: Path, part: str, kind: str) -> Path:
    # Unpacking tools leave train-images.idx3-ubyte, or a folder of that name around the file.
    pattern = f"{part}-{kind}?idx?-ubyte"
    for depth in ("", "*/", "*/*/"):
        for ending in ("", ".gz"):
            if files := sorted(p for p in directory.glob(depth + pattern + ending) if p.is_file()):
                if len({file.parent for file in files}) > 1:
                    raise ValueError(f"{directory} holds several data sets. Name one's folder.")
                return files[0]
    raise FileNotFoundError(f"{directory} has no MNIST-format file {pattern}, gzipped or not.")


def _read_idx(path: Path, rank: int) -> np.ndarray:
    content = path.read_bytes()
    # Told by content: browsers often unpack a download and leave .gz in its name.
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is damaged or truncated: {error}.") from error
    header = 4 + 4 * rank
    if len(content) < header or content[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"{path} is not an IDX file of unsigned bytes with {rank} axes.")
    shape = np.frombuffer(content, ">u4", rank, offset=4).tolist()
    if len(content) - header != math.prod(shape):
        raise ValueError(f"{path} is damaged or truncated: its size does not fit shape {shape}.")
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
