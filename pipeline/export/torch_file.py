"""Write the files that `torch.save` would write, without torch: a zip of one pickle and each tensor's bytes."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_STORAGES = {np.dtype(np.int64): "LongStorage", np.dtype(np.bool_): "BoolStorage"}


def save_plain(path: Path, value: dict[int, int]) -> None:
    """Save a value that holds no tensors."""
    _save(path, pickle.dumps(value, 2), [])


def save_tensors(path: Path, tensors: dict[str, NDArray[Any]]) -> None:
    """Save a dict of int64 or bool vectors as tensors.

    `pickle` can refer only to classes that it can import, and torch is not installed, so the opcodes are written here.
    """
    items = b"".join(_value(name) + _tensor(str(key), array) for key, (name, array) in enumerate(tensors.items()))
    body = pickle.PROTO + b"\2" + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP
    _save(path, body, [array.astype(array.dtype.newbyteorder("<")).tobytes() for array in tensors.values()])


def _tensor(key: str, array: NDArray[Any]) -> bytes:
    """Return the opcodes that rebuild a tensor from the zip member data/KEY."""
    storage = _tuple(_value("storage"), _name("torch", _STORAGES[array.dtype]), *map(_value, (key, "cpu", len(array))))
    hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage + pickle.BINPERSID, *map(_value, (0, array.shape, (1,), False)), hooks)
    return _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _value(value: Any) -> bytes:
    """Return the opcodes of a plain value, without the pickle's header and its STOP."""
    return pickle.dumps(value, 2)[2:-1]


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _save(path: Path, pickled: bytes, storages: list[bytes]) -> None:
    members = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    members.update((f"data/{key}", data) for key, data in enumerate(storages))
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
