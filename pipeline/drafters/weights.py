"""Read and write safetensors files without torch, a block of rows at a time, so that memory stays flat."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import orjson
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pipeline.core import files
from pipeline.core.errors import PipelineError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# The dtypes of weights that are not quantized, by their names in a safetensors file.
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    **{name: np.dtype(code) for name, code in {"F16": "<f2", "F32": "<f4", "F64": "<f8"}.items()},
    **{name: np.dtype(code) for name, code in {"BOOL": "?", "I32": "<i4", "I64": "<i8"}.items()},
}
BLOCK = 1 << 22  # how many values are in memory at a time
DIVERGED = "holds NaN or infinity: the training diverged."
# A trainer may save these copies of the model's weights. SGLang takes the embedding from the model, and does not need
# the other two.
TARGET_COPIES = ("embed_tokens.weight", "verifier_lm_head.weight", "verifier_norm.weight")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A tensor in a file. Its values are read only on request."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_quantized(self) -> bool:
        return self.dtype not in DTYPES

    @property
    def is_finite(self) -> bool:
        """Say whether the tensor has no NaN and no infinity."""
        return all(np.isfinite(_computable(block)).all() for block in self.blocks())

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the values in their stored dtype, a block of rows at a time."""
        for rows in _row_blocks(self.shape):
            # The file is opened for each block, because what is read from an open file stays mapped into memory.
            with _opened(self.path) as file:
                block = file.get_slice(self.name)[rows] if rows else file.get_tensor(self.name)
            yield block

    def read(self, columns: int | None = None) -> NDArray[Any]:
        """Return all the values, or a matrix's first `columns` columns. bfloat16 is returned as float32."""
        parts = [_computable(block[:, :columns].copy() if columns else block) for block in self.blocks()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


Weights = Mapping[str, Tensor | NDArray[Any]]


def weight_files(folder: Path) -> list[Path]:
    """Return the folder's one file of weights, or its index and the files that the index names, or an empty list."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        return []
    try:
        names = set(orjson.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _damaged(folder / INDEX, "it is not an index of weights") from None
    shards = sorted(path for path in folder.glob("*.safetensors") if path.name in names)
    if len(shards) < len(names):
        raise _damaged(folder / INDEX, "a file that it names is not in the folder")
    return [folder / INDEX, *shards]


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def read_tensors(paths: list[Path]) -> dict[str, Tensor]:
    """Return the tensors in the files that `weight_files` found, by name."""
    tensors = {}
    for path in (path for path in paths if path.name != INDEX):
        with _opened(path) as file:
            for name in file.offset_keys():
                found = file.get_slice(name)
                tensors[name] = Tensor(path, name, found.get_dtype(), tuple(found.get_shape()))
    return tensors


def shape_problems(
    tensors: Mapping[str, Tensor], expected: Mapping[str, Shape], ignored: Collection[str]
) -> Iterator[str]:
    """Yield a sentence for each tensor that is missing, unknown, of the wrong shape or not finite.

    SGLang skips a tensor that it does not know, and leaves a missing tensor at its initial values. The server then runs
    without an error, and the only sign is that fewer drafts are accepted.
    """
    for name, shape in expected.items():
        if name not in tensors:
            yield f"{name} is missing."
        elif tensors[name].shape != shape:
            yield f"{name} has the shape {list(tensors[name].shape)}, and the config asks for {list(shape)}."
        elif not tensors[name].is_finite:
            yield f"{name} {DIVERGED}"
    for name in sorted(tensors.keys() - {*expected, *ignored}):
        if not name.endswith(".inv_freq"):  # SGLang computes that tensor itself
            yield f"{name} has no place in the config, so SGLang would skip it."


def write_tensors(path: Path, weights: Weights) -> None:
    """Write a safetensors file: the header's length in 8 bytes, the header as JSON, and then the tensors' bytes.

    The safetensors package is not used here, because it needs every tensor in memory at once.
    """
    names = {dtype: name for name, dtype in DTYPES.items()}
    dtypes = {name: each.dtype if isinstance(each, Tensor) else names[each.dtype] for name, each in weights.items()}
    widest_first = sorted(weights, key=lambda name: -DTYPES[dtypes[name]].itemsize)  # this keeps each tensor aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in widest_first:
        start, end = end, end + prod(weights[name].shape) * DTYPES[dtypes[name]].itemsize
        header[name] = {"dtype": dtypes[name], "shape": weights[name].shape, "data_offsets": (start, end)}
    encoded = orjson.dumps(header)
    encoded += b" " * (-len(encoded) % 8)
    with files.replacing(path) as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for values in map(weights.__getitem__, widest_first):
            if isinstance(values, Tensor):
                file.writelines(block.tobytes() for block in values.blocks())
            else:
                file.writelines(values[rows].tobytes() for rows in _row_blocks(values.shape))


def _row_blocks(shape: tuple[int, ...]) -> list[slice | None]:
    """Return the ranges of rows that split a tensor into blocks. A small tensor is one block, which None stands for."""
    if prod(shape) <= BLOCK:
        return [None]
    step = max(1, BLOCK // prod(shape[1:]))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def _computable(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.float32) if values.dtype == BFLOAT16 else values


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        how = f"it is not a safetensors file, or is not as long as its header says ({error!s:.120})"
        raise _damaged(path, f"{how}. It may be a Git LFS pointer") from None


def _damaged(path: Path, how: str) -> PipelineError:
    return PipelineError(f"{path} is damaged: {how}. Copy it again, or use another epoch's checkpoint.")
