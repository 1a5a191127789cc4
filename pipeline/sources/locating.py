"""Find the files that a `source:` means: a local file, folder or glob, or a data set on the Hub."""

import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

from pipeline.core.config import Dataset, with_home
from pipeline.core.errors import UsageError, suggest
from pipeline.sources import hub
from pipeline.sources.readers import READERS, suffix_of

# Data files that cannot be read. They are listed all the same, so that each is refused by name and not passed over.
_UNREADABLE = re.compile(r"\.(xls[xmb]?|ods|numbers|feather|avro|orc|pkl|sqlite|[tr]ar|t?gz|zip|7z|jsonl\.\d[-\w]*)$")
_NOT_DATA = re.compile(r"state\.json|dataset_(info|infos|dict)\.json|cache-\w+\.arrow|(?i:readme|licen[cs]e)\.txt")
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX|~\$)")
_SPLIT_NAME = re.compile(r"(train|test|validation|valid|val|dev|eval)(_\w+)?")
ALL_FILES = ("**/*",)  # As `data_files`, this also takes the text files of a folder.
# A folder that has one of these files, with this text near its start, is an OUT, an export or a drafter.
_OUR_FOLDERS = {
    "*/.dataset": b"",
    "settings.json": b'"identities"',
    "export.json": b'"loss_tokens"',
    "README.md": b"# EAGLE-3 training data for",
    "config.json": b'"(architectures|speculators_config)"',
}
_MEASURED = b'"(accept_length|verify_passes)":'  # This text marks a file that `measure` wrote.


def is_on_hub(dataset: Dataset) -> bool:
    looks_like_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", dataset.source)
    looks_like_file = suffix_of(dataset.source) in READERS or _UNREADABLE.search(dataset.source.lower())
    return bool(looks_like_id) and not looks_like_file and not (dataset.base / dataset.source).exists()


def source_files(dataset: Dataset) -> dict[str, int]:
    """Return the size of each of the source's files, by name."""
    if is_on_hub(dataset):
        return hub.list_files(dataset)
    if found := local_files(dataset):
        if broken := next((path for path in found if not path.exists()), None):
            raise UsageError(f"{dataset.name}: {broken} is a link that leads to no file. Fix the link, or remove it.")
        return {str(path): path.stat().st_size for path in found}
    path = dataset.base / with_home(dataset.source)
    problem = "holds no JSONL, JSON, CSV, Parquet, Arrow or text file" if path.is_dir() else "does not exist"
    raise UsageError(f"{dataset.name}: {path} {problem}. Check the path; in a config it is relative to that file.")


def local_files(dataset: Dataset) -> list[Path]:
    """Return the files of a local source. Raise UsageError if a folder lacks the `data_files`, `subset` or `split`."""
    pattern = with_home(dataset.source)
    path = dataset.base / pattern
    if path.exists() and not path.is_dir():
        return [path]
    root = dataset.base.joinpath(*takewhile(lambda part: not re.search(r"[*?[]", part), pattern.parts))
    matches = [path] if path.exists() else _not_ours(_glob(str(pattern), dataset.base), root)
    found = set(_data_among((match for match in matches if not match.is_dir()), dataset.data_files == ALL_FILES))
    for folder in filter(Path.is_dir, matches):
        found.update(folder / name for name in _in_folder(folder, dataset))
    return sorted(found)


def _glob(pattern: str, folder: Path) -> list[Path]:
    """Return the matches inside a folder, whose own name is never taken as a pattern."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]  # noqa: PTH207


def _opens_with(path: Path, pattern: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(pattern, file.read(1 << 14)))
    return False


def _not_ours(paths: Iterable[Path], root: Path) -> list[Path]:
    """Return the paths without what this program wrote beneath `root`: an OUT, export, drafter or measurement."""

    @cache
    def is_in_ours(path: Path) -> bool:
        marks = (_opens_with(file, text) for name, text in _OUR_FOLDERS.items() for file in path.glob(name))
        return root in path.parents and (is_in_ours(path.parent) or (path.is_dir() and any(marks)))

    kept = (path for path in paths if not is_in_ours(path))
    return [path for path in kept if not (".json" in path.suffix and _opens_with(path, _MEASURED))]


def _data_among(paths: Iterable[Path], with_text: bool = False) -> list[Path]:
    """Return the data files. Text files and logs beside other data are likely notes, so they count only `with_text`."""
    readers = {path: READERS.get(suffix_of(path.name)) for path in paths}
    found = set(readers.values())
    passed_over = {"text", "log"} if found - {"text", "log", None} else {"text"} if "log" in found else set()
    data = [path for path, reader in readers.items() if reader and (with_text or reader not in passed_over)]
    converted = {path.with_suffix("") for path in data}  # a.xlsx is not needed if a.csv is there
    others = [path for path, reader in readers.items() if not reader and path.with_suffix("") not in converted]
    return data + [path for path in others if _UNREADABLE.search(path.name.lower())]


def _in_folder(folder: Path, dataset: Dataset) -> list[Path]:
    """Return the dataset's files, relative to the folder, which may also hold other subsets and splits."""
    inside = (path.relative_to(folder) for path in _not_ours(folder.rglob("*"), folder) if not path.is_dir())
    visible = [path for path in inside if not _NOT_DATA.fullmatch(path.name) and not _HIDDEN.search(path.as_posix())]
    paths = _data_among(visible, dataset.data_files == ALL_FILES)
    if dataset.data_files == ALL_FILES or not paths:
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
    found = subset and ([path for path in paths if subset in path.parts] or _named_after(subset, paths))
    if found or subset in (None, "default"):
        return found or paths
    names = sorted({path.parts[0] if len(path.parts) > 1 else _stem(path) for path in paths})
    raise UsageError(f"{where} has no subset named {subset}. {suggest(str(subset), names):.900} Set `subset:`.")


def _of_split(paths: list[Path], split: str, where: str) -> list[Path]:
    """Return the files of a split. If no file is named `train`, all count, unless they are of several other splits."""
    names = {name for path in paths for name in (*path.parts[:-1], _stem(path)) if _SPLIT_NAME.fullmatch(name)}
    if (found := _named_after(split, paths)) or (split == "train" and len(names) < 2):
        return found or paths
    choice = suggest(split, sorted(names or set(map(_stem, paths))))
    raise UsageError(f"{where} has no split named {split}. {choice:.900} Set `split:` or `data_files:`.")


def _named_after(name: str, paths: list[Path]) -> list[Path]:
    """Return the paths that have the form NAME/..., NAME.jsonl or NAME-00000-of-00004.parquet."""
    return [path for path in paths if re.search(rf"(^|/){re.escape(name)}(/|-\d|\.)", path.as_posix())]


def _stem(path: Path) -> str:
    return re.split(r"-\d|\.", path.name)[0]
