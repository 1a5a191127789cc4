"""Safetensors files, read and written without torch.

A file is the length of its header in 8 bytes, the header as JSON, and then the tensors' bytes. The safetensors package
cannot give bfloat16 to numpy.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from pipeline.core import files
from pipeline.core.errors import PipelineError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
LONGEST_HEADER = 100_000_000  # bytes; the format's own limit
DTYPES = {"BOOL": "?", "I32": "<i4", "I64": "<i8", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_PART = 1 << 26  # bytes that are written at once
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


@dataclass(frozen=True)
class Tensor:
    path: Path
    dtype: str  # one that is not in DTYPES is quantized, and cannot be read
    shape: tuple[int, ...]
    offset: int

    @property
    def stored(self) -> NDArray[Any]:
        """Mapped from the file, with bfloat16 as its bits."""
        return np.memmap(self.path, DTYPES[self.dtype], "r", self.offset, self.shape)

    def read(self, index: Any = ...) -> NDArray[Any]:
        values = np.array(self.stored[index])
        return (values.astype("<u4") << 16).view("<f4") if self.dtype == "BF16" else values  # half a float32


def weight_files(folder: Path) -> list[Path]:
    """The one file, or the index and the files that it names. Empty where there are no safetensors."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        return []
    try:
        names = set(orjson.loads((folder / INDEX).read_bytes())["weight_map"].values())
        shards = sorted(path for path in folder.glob("*.safetensors") if path.name in names)
    except _MALFORMED:
        raise _damaged(folder / INDEX, "it is not an index of weights") from None
    if len(shards) < len(names):
        raise _damaged(folder / INDEX, "a file that it names is not in the folder")
    return [folder / INDEX, *shards]


def read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if path.name != INDEX:
            try:
                tensors.update(_read_header(path))
            except _MALFORMED:
                raise _damaged(path, "it is not a safetensors file, and may be a Git LFS pointer") from None
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    """The arrays are as `Tensor.stored` gives them."""
    names = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, values in widest_first:
        header[name] = {"dtype": names[values.dtype], "shape": values.shape, "data_offsets": (end, end + values.nbytes)}
        end += values.nbytes
    encoded = orjson.dumps(header)
    encoded += b" " * (-len(encoded) % 8)
    with files.replacing(path) as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _, values in widest_first:
            file.writelines(part.tobytes() for part in np.array_split(values, values.nbytes // _PART + 1))


def _read_header(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > LONGEST_HEADER:
            raise ValueError
        header = orjson.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    size = 8 + length
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensor = Tensor(path, entry["dtype"], tuple(entry["shape"]), 8 + length + start)
        dtype = DTYPES.get(tensor.dtype)
        if start < 0 or (dtype and end - start != prod(tensor.shape) * np.dtype(dtype).itemsize):
            raise ValueError
        tensors[name] = tensor
        size = max(size, 8 + length + end)
    if path.stat().st_size != size:
        raise _damaged(path, f"it has {path.stat().st_size:,} bytes, and its header says {size:,}")
    return tensors


def _damaged(path: Path, how: str) -> PipelineError:
    return PipelineError(f"{path} is damaged: {how}. Copy it again, or use another epoch's checkpoint.")
