"""Which files a `source:` means: a file, a folder or a glob here, or a data set on the Hub."""

import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError, suggest
from pipeline.sources import hub
from pipeline.sources.readers import READERS, suffix_of

# Data that no reader takes. Such a file is listed all the same, so that it is refused by name and not passed over.
_UNREADABLE = re.compile(
    r"\.(xls[xmb]?|ods|numbers|feather|avro|orc|pkl|sqlite|tar|t?gz|zip|7z|rar|jsonl\.\d[-\w]*)$", re.I
)
_NOT_DATA = re.compile(r"state\.json|dataset_(info|infos|dict)\.json|cache-\w+\.arrow|(?i:readme|licen[cs]e)\.txt")
_SPLIT_NAME = re.compile(r"(train|test|validation|valid|val|dev|eval)(_\w+)?")
_ALL_FILES = ("**/*",)
# A folder that has one of these files, with this text near its start, is an OUT, an export or a drafter.
_OUR_FOLDERS = {
    "*/.dataset": b"",
    "settings.json": b'"identities"',
    "export.json": b'"loss_tokens"',
    "README.md": b"# EAGLE-3 training data for",
    "config.json": b'"(architectures|speculators_config)"',
}
_MEASURED = b'"(accept_length|verify_passes)":'  # in what `measure` writes


def excluded_source(dataset: Dataset, source: str) -> Dataset:
    """One entry of `exclude`, as a dataset to read. All of a folder's files count, whatever their split."""
    fields: dict[str, Any] = {"name": dataset.name, "base": dataset.base, "generation": dataset.generation}
    return Dataset(source=source, data_files=_ALL_FILES, turns="all", **fields)


def is_on_hub(dataset: Dataset) -> bool:
    looks_like_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", dataset.source)
    looks_like_file = suffix_of(dataset.source) in READERS or _UNREADABLE.search(dataset.source)
    return bool(looks_like_id) and not looks_like_file and not _path(dataset).exists()


def source_files(dataset: Dataset) -> dict[str, int]:
    """The size of each file, by name."""
    if is_on_hub(dataset):
        try:
            return hub.list_files(dataset)
        except hub.HubError as error:
            raise hub.explained(error, dataset) from None
    if found := local_files(dataset):
        if broken := next((path for path in found if not path.exists()), None):
            raise UsageError(f"{dataset.name}: {broken} is a link that leads to no file. Mend it, or remove it.")
        return {str(path): path.stat().st_size for path in found}
    path = _path(dataset)
    problem = "holds no JSONL, JSON, CSV, Parquet, Arrow or text file" if path.is_dir() else "does not exist"
    raise UsageError(f"{dataset.name}: {path} {problem}. Check the path; in a config it is relative to that file.")


def local_files(dataset: Dataset) -> list[Path]:
    """Raises UsageError where a folder lacks the dataset's `data_files`, `subset` or `split`."""
    path = _path(dataset)
    if path.exists() and not path.is_dir():
        return [path]
    pattern = Path(dataset.source).expanduser()
    root = dataset.base.joinpath(*takewhile(lambda part: not re.search(r"[*?[]", part), pattern.parts))
    matches = [path] if path.exists() else _not_ours(_glob(str(pattern), dataset.base), root)
    found = set(_data_among((match for match in matches if not match.is_dir()), dataset.data_files == _ALL_FILES))
    for folder in filter(Path.is_dir, matches):
        found.update(folder / name for name in _in_folder(folder, dataset))
    return sorted(found)


def _path(dataset: Dataset) -> Path:
    return dataset.base / Path(dataset.source).expanduser()


def _glob(pattern: str, folder: Path) -> list[Path]:
    """The folder's own name is never taken as a pattern."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]  # noqa: PTH207


def _not_ours(paths: Iterable[Path], root: Path) -> list[Path]:
    """Leave out what this program wrote beneath `root`: an OUT, an export, a drafter, or the results of `measure`."""

    @cache
    def is_in_ours(path: Path) -> bool:
        marks = (_opens_with(file, text) for name, text in _OUR_FOLDERS.items() for file in path.glob(name))
        return root in path.parents and (is_in_ours(path.parent) or (path.is_dir() and any(marks)))

    kept = (path for path in paths if not is_in_ours(path))
    return [path for path in kept if not (".json" in path.suffix and _opens_with(path, _MEASURED))]


def _opens_with(path: Path, pattern: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(pattern, file.read(1 << 14)))
    return False


def _data_among(paths: Iterable[Path], with_text: bool = False) -> list[Path]:
    """Return the data files. Text files beside others are more likely notes than prompts, and count only on request."""
    readers = {path: READERS.get(suffix_of(path.name)) for path in paths}
    with_text = with_text or set(readers.values()) <= {"text", None}
    data = [path for path, reader in readers.items() if reader and (with_text or reader != "text")]
    converted = {path.with_suffix("") for path in data}  # a.xlsx is no loss beside a.csv
    others = [path for path, reader in readers.items() if not reader and path.with_suffix("") not in converted]
    return data + [path for path in others if _UNREADABLE.search(path.name)]


def _in_folder(folder: Path, dataset: Dataset) -> list[Path]:
    """Relative to the folder. A copy of a Hub data set may hold other subsets and splits too."""
    inside = (path.relative_to(folder) for path in _not_ours(folder.rglob("*"), folder) if not path.is_dir())
    visible = [
        path
        for path in inside
        if not _NOT_DATA.fullmatch(path.name)
        and not any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts)
    ]
    paths = _data_among(visible, dataset.data_files == _ALL_FILES)
    if dataset.data_files == _ALL_FILES or not paths:
        return paths
    where = f"{dataset.name}: {folder}"
    if not dataset.data_files:
        return _of_split(_of_subset(paths, dataset.subset, where), dataset.split, where)
    chosen = []
    for pattern in dataset.data_files:
        matches = {folder / pattern, *_glob(pattern, folder)}
        if not (named := _data_among(path for path in visible if folder / path in matches)):
            raise UsageError(f"{where} has no file {pattern}. {suggest(pattern, map(str, paths))} Set `data_files:`.")
        chosen += named
    return chosen


def _of_subset(paths: list[Path], subset: str | None, where: str) -> list[Path]:
    if subset is None:
        return paths
    in_its_folder = [path for path in paths if subset in path.parts]
    if found := in_its_folder or _named_after(subset, paths) or (paths if subset == "default" else []):
        return found
    names = {path.parts[0] if len(path.parts) > 1 else _stem(path) for path in paths}
    raise UsageError(f"{where} has no subset named {subset}. {_listing(names)} Set `subset:`, or remove it.")


def _of_split(paths: list[Path], split: str, where: str) -> list[Path]:
    """`train`, the default, also means all files, unless they are those of several other splits."""
    if found := _named_after(split, paths):
        return found
    names = {name for path in paths for name in (*path.parts[:-1], _stem(path)) if _SPLIT_NAME.fullmatch(name)}
    if split == "train" and len(names) < 2:
        return paths
    listing = _listing(names or set(map(_stem, paths)))
    raise UsageError(f"{where} has no split named {split}. {listing} Set `split:`, or name files with `data_files:`.")


def _named_after(name: str, paths: list[Path]) -> list[Path]:
    """NAME/..., NAME.jsonl or NAME-00000-of-00004.parquet."""
    pattern = re.compile(rf"(^|/){re.escape(name)}(/|-\d|\.)")
    return [path for path in paths if pattern.search(path.as_posix())]


def _stem(path: Path) -> str:
    return re.split(r"-\d|\.", path.name)[0]


def _listing(names: set[str]) -> str:
    return f"It has: {', '.join(sorted(names)[:30])}{', ...' if len(names) > 30 else ''}."
