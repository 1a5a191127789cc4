"""Data sets on the Hub: list their files, and read those through outages."""

import logging
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from fsspec.spec import AbstractBufferedFile

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError, suggest

T = TypeVar("T")
PROTOCOL = "hf://"
TIMEOUT = 10  # seconds for one request
PATIENCE = 600  # seconds for one outage
FIRST_CONTACT_TRIES = 3  # a Hub that has never answered more likely means no network than an outage
BLOCK = 4 << 20
log = logging.getLogger(__name__)
_has_answered = threading.Event()
_importing = threading.Lock()


class HubError(UsageError):
    """A request to the Hub failed. `explained` adds the source and the cure."""


class HubUnreachable(HubError):
    """The source may be right, but the Hub does not answer."""


def list_files(dataset: Dataset) -> dict[str, int]:
    """The size of each file of the split, by name."""
    with _importing:  # sources are listed by several threads at once
        import datasets

        datasets.disable_progress_bars()
        datasets.logging.set_verbosity_error()
        library = _library()

    def ping() -> None:
        library.HfApi().dataset_info(dataset.source, revision=dataset.revision, timeout=TIMEOUT)
        _has_answered.set()

    def resolve() -> Any:
        # `datasets` reports an outage as a wrong name or a missing file. The requests before and after tell which.
        ping()
        try:
            data_files = list(dataset.data_files) or None
            return datasets.load_dataset_builder(
                dataset.source, dataset.subset, revision=dataset.revision, data_files=data_files
            )
        finally:
            ping()

    splits = {str(name): files for name, files in _retried(resolve, dataset.source).config.data_files.items()}
    split = "train" if dataset.data_files else dataset.split  # `datasets` puts every named file there
    if split not in splits:
        raise HubError(f"has no split named {split}. {suggest(split, splits)} Set `split:` in the config.")
    system = library.HfFileSystem()
    return _retried(lambda: {str(name): system.size(str(name)) for name in splits[split]}, dataset.source)


def explained(error: HubError, dataset: Dataset) -> HubError:
    return type(error)(
        f"{dataset.name}: {dataset.source} {error} To use a local copy, fetch it with "
        f"`hf download {dataset.source} --repo-type dataset --local-dir DIR` and set `source: DIR`."
    )


class HubFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file on the Hub. A read that fails is tried again, so an outage loses nothing that was read before it.

    Parquet is read without `read_ahead`, which would fetch the columns that lie between the wanted ones.
    """

    def __init__(self, name: str, read_ahead: bool) -> None:
        _has_answered.set()  # it has listed this file
        system = _library().HfFileSystem()
        self._source = "/".join(name.removeprefix(PROTOCOL).split("/")[1:3]).partition("@")[0]
        self._file = _retried(lambda: system.open(name, "rb", cache_type="none"), self._source)
        cache_type = "readahead" if read_ahead else "none"
        super().__init__(system, name, block_size=BLOCK, cache_type=cache_type, size=self._file.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        def fetch() -> bytes:
            self._file.seek(start)
            return self._file.read(end - start)

        return _retried(fetch, self._source)


@cache
def _library() -> Any:
    import huggingface_hub

    huggingface_hub.logging.set_verbosity(logging.ERROR)  # it would log each of its own retries
    return huggingface_hub


def _retried(request: Callable[[], T], source: str) -> T:
    """Raises only HubError, whichever of the libraries' many errors was the cause."""
    from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_exponential

    def never_answered(state: RetryCallState) -> bool:
        return not _has_answered.is_set() and state.attempt_number >= FIRST_CONTACT_TRIES

    def announce(state: RetryCallState) -> None:
        if state.attempt_number == 1 and _has_answered.is_set():
            log.warning("%s: the Hub does not answer. Trying again for up to %d minutes.", source, PATIENCE // 60)

    retrying = Retrying(
        retry=retry_if_exception(_is_outage),
        wait=wait_exponential(max=15),
        stop=stop_after_delay(PATIENCE) | never_answered,  # type: ignore[operator]
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(request)
    except Exception as error:
        raise _as_hub_error(error) from None


def _is_outage(error: BaseException | None) -> bool:
    if error is None or type(error).__name__ == "OfflineModeIsEnabled":
        return False
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status >= 500 or status in (408, 429)
    # The HTTP client differs between releases of huggingface_hub, so its error is known by name.
    is_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return is_transport or isinstance(error, ConnectionError | TimeoutError) or _is_outage(error.__cause__)


def _as_hub_error(error: Exception) -> HubError:
    kind = type(error).__name__
    said = (str(error).strip() or kind).splitlines()[0][:200]
    if not _is_outage(error):
        if "Gated" in kind or "is a gated dataset" in str(error):
            return HubError("is gated. Accept its terms on the Hub, and set HF_TOKEN.")
        if kind == "FileNotFoundError":
            return HubError(f"lacks a file ({said}). Check `data_files:` and `revision:`.")
        if "NotFound" in kind:
            return HubError(f"is neither a path here nor found on the Hub ({said}). Check `source:` and `revision:`.")
        if isinstance(error, ValueError):
            return HubError(f"cannot be loaded ({said}). Check `subset:`.")
    return HubUnreachable(f"cannot be fetched from the Hub ({said}). Check the network, and run the command again.")
