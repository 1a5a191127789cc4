"""Which files a `source:` means: a file, a folder or a glob here, or a data set on the Hub."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.config import Dataset
from pipeline.errors import UsageError, suggest

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.(gz|bz2|xz|zst|zip))?$", re.I)
_NOT_DATA = re.compile(r"state\.json|dataset_(info|infos|dict)\.json|cache-\w+\.arrow")
HUB_TIMEOUT = 10


def _path(dataset: Dataset) -> Path:
    return dataset.base / Path(dataset.source).expanduser()


def excluded_source(dataset: Dataset, source: str) -> Dataset:
    """One entry of `exclude`, as a dataset to read. All of a folder's files count, whatever their split."""
    fields = {"name": dataset.name, "base": dataset.base, "generation": dataset.generation}
    return Dataset(source=source, data_files=("**/*",), turns="all", **fields)


def is_on_hub(dataset: Dataset) -> bool:
    looks_like_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", dataset.source) and not _DATA_FILE.search(dataset.source)
    return bool(looks_like_id) and not _path(dataset).exists()


def local_files(dataset: Dataset) -> list[Path]:
    path = _path(dataset)
    if path.exists():
        matches = [path]
    else:  # only the source is a pattern, whatever its folder is called
        pattern = str(Path(dataset.source).expanduser())
        matches = [dataset.base / name for name in glob.glob(pattern, root_dir=dataset.base, recursive=True)]  # noqa: PTH207
    found = set()
    for match in matches:
        if match.is_dir():
            found.update(_in_folder(match, dataset))
        elif match == path or _DATA_FILE.search(match.name):
            found.add(match)
    return sorted(found)


def _in_folder(folder: Path, dataset: Dataset) -> list[Path]:
    """A copy of a Hub data set may hold other subsets and splits too."""
    inside = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    paths = [
        path
        for path in inside
        if _DATA_FILE.search(path.name)
        and not _NOT_DATA.fullmatch(path.name)
        and not any(part.startswith((".", "__MACOSX")) for part in path.parts)
    ]
    paths = [path for path in paths if dataset.subset in path.parts] or paths
    split = re.compile(rf"(^|/){re.escape(dataset.split)}(/|-\d|\.)")
    return [folder / path for path in [path for path in paths if split.search(path.as_posix())] or paths]


def source_files(dataset: Dataset) -> list[str]:
    if is_on_hub(dataset):
        with hub_errors(dataset):
            return _hub_files(dataset)
    if found := local_files(dataset):
        return [str(path) for path in found]
    path = _path(dataset)
    problem = "holds no JSONL, JSON, CSV, Parquet or Arrow file" if path.is_dir() else "does not exist"
    raise UsageError(f"{dataset.name}: {path} {problem}. Check the path; in a config it is relative to that file.")


def _hub_files(dataset: Dataset) -> list[str]:
    import datasets
    import huggingface_hub

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    # One plain request first: `datasets` retries a dead network for a long time, then blames the name.
    huggingface_hub.HfApi().dataset_info(dataset.source, revision=dataset.revision, timeout=HUB_TIMEOUT)
    builder = datasets.load_dataset_builder(dataset.source, dataset.subset, revision=dataset.revision)
    splits = {str(name): files for name, files in builder.config.data_files.items()}
    if dataset.split not in splits:
        raise UsageError(
            f"{dataset.name}: {dataset.source} has no split named {dataset.split}. {suggest(dataset.split, splits)} "
            f"Set `split:` in the config. {_local_copy(dataset)}"
        )
    return [str(name) for name in splits[dataset.split]]


def _local_copy(dataset: Dataset) -> str:
    return (
        f"To use a local copy, fetch it with `hf download {dataset.source} --repo-type dataset --local-dir DIR` and "
        "set `source: DIR`."
    )


@contextmanager
def hub_errors(dataset: Dataset) -> Iterator[None]:
    """`datasets`, `huggingface_hub` and their HTTP client raise many kinds of error, and all mean one of these."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if not is_on_hub(dataset):
            raise
        said = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        if "Gated" in type(error).__name__ or "is a gated dataset" in str(error):
            problem = "is gated. Accept its terms on the Hub, and set HF_TOKEN."
        elif "NotFound" in type(error).__name__:
            problem = f"is neither a path here nor found on the Hub ({said}). Check `source:` and `revision:`."
        elif isinstance(error, ValueError):
            problem = f"cannot be loaded ({said}). Check `subset:`."
        else:
            problem = f"cannot be fetched from the Hub ({said}). Check the network."
        raise UsageError(f"{dataset.name}: {dataset.source} {problem} {_local_copy(dataset)}") from None
