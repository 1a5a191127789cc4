"""List the files of a data set on the Hub, and read them in a way that outlasts an outage."""

import logging
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from fsspec.spec import AbstractBufferedFile
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
)

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError, suggest

T = TypeVar("T")
PROTOCOL = "hf://"
TIMEOUT = 10  # seconds to wait for one request
PATIENCE = 600  # seconds to wait for an outage to end
FIRST_TRIES = 3  # If the Hub has never answered, the cause is more likely no network than an outage.
BLOCK = 4 << 20
log = logging.getLogger(__name__)
_has_answered = threading.Event()
_importing = threading.Lock()


class HubUnreachable(UsageError):
    """The source may be right, but the Hub does not answer."""


def list_files(dataset: Dataset) -> dict[str, int]:
    """Return the size of each file of the dataset's split, by name."""
    with _importing:  # Several threads list sources at once.
        import datasets

        datasets.disable_progress_bars()
        datasets.logging.set_verbosity_error()
        library = _library()

    def ping() -> None:
        library.HfApi().dataset_info(dataset.source, revision=dataset.revision, timeout=TIMEOUT)
        _has_answered.set()

    def sizes() -> dict[str, int]:
        # `datasets` reports an outage as a wrong name or a missing file. The pings raise the real error in that case.
        ping()
        try:
            options = {"revision": dataset.revision, "data_files": list(dataset.data_files) or None}
            splits = datasets.load_dataset_builder(dataset.source, dataset.subset, **options).config.data_files
        finally:
            ping()
        split = "train" if dataset.data_files else dataset.split  # `datasets` puts every named file into "train".
        if split not in splits:
            raise UsageError(f"has no split named {split}. {suggest(split, map(str, splits))} Set `split:`.")
        return {str(name): library.HfFileSystem().size(str(name)) for name in splits[split]}

    return _retried(sizes, dataset.source, f"{dataset.name}: ")


class HubFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file on the Hub. A read that fails is tried again, so an outage loses nothing that was read before it."""

    def __init__(self, name: str) -> None:
        _has_answered.set()  # The Hub has listed this file.
        system = _library().HfFileSystem()
        self._source = "/".join(name.removeprefix(PROTOCOL).split("/")[1:3]).partition("@")[0]
        size = _retried(lambda: system.size(name), self._source)
        cache_type = "none" if name.endswith(".parquet") else "readahead"  # Reading ahead would fetch unused columns.
        super().__init__(system, name, block_size=BLOCK, cache_type=cache_type, size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return _retried(lambda: self.fs.cat_file(self.path, start, end, cache_type="none"), self._source)


@cache
def _library() -> Any:
    import huggingface_hub

    huggingface_hub.logging.set_verbosity(logging.ERROR)  # The library would log each of its own retries.
    return huggingface_hub


def _retried(request: Callable[[], T], source: str, prefix: str = "") -> T:
    """Return the result of a request, and try it again during an outage. Every failure becomes a UsageError."""

    def announce(state: RetryCallState) -> None:
        if state.attempt_number == 1 and _has_answered.is_set():
            log.warning("%s: the Hub does not answer. Trying again for up to %d minutes.", source, PATIENCE // 60)

    def gives_up(state: RetryCallState) -> bool:
        return (stop_after_delay(PATIENCE) if _has_answered.is_set() else stop_after_attempt(FIRST_TRIES))(state)

    retrying = Retrying(stop=gives_up, wait=wait_exponential(max=15), retry=retry_if_exception(_is_outage))
    try:
        return retrying.copy(before_sleep=announce, reraise=True)(request)
    except Exception as error:
        raise _explained(error, source, prefix) from None


def _is_outage(error: BaseException | None) -> bool:
    if error is None or type(error).__name__ == "OfflineModeIsEnabled":
        return False
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status >= 500 or status in (408, 429)
    # The HTTP client differs between releases of huggingface_hub, so its error is recognised by name.
    is_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return is_transport or isinstance(error, ConnectionError | TimeoutError) or _is_outage(error.__cause__)


def _explained(error: Exception, source: str, prefix: str) -> UsageError:
    """Return an error that gives the cause and the cure for one of the libraries' many errors."""
    name, said = type(error).__name__, (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    causes = {
        str(error): isinstance(error, UsageError),
        "is gated. Accept its terms on the Hub, and set HF_TOKEN.": "Gated" in name or "gated dataset" in str(error),
        f"lacks a file ({said}). Check `data_files:` and `revision:`.": name == "FileNotFoundError",
        f"is neither a path here nor found on the Hub ({said}). Check `source:` and `revision:`.": "NotFound" in name,
        f"cannot be loaded ({said}). Check `subset:`.": isinstance(error, ValueError),
    }
    cause = next((text for text, applies in causes.items() if applies and not _is_outage(error)), None)
    problem = cause or f"cannot be fetched from the Hub ({said}). Check the network, and run the command again."
    copy = f"fetch it with `hf download {source} --repo-type dataset --local-dir DIR` and set `source: DIR`"
    return (UsageError if cause else HubUnreachable)(f"{prefix}{source} {problem} To use a local copy, {copy}.")
