"""The best speed that the latest run held, kept in OUT for the forecast.

Stored rows cannot give it: a trial spends most of its time waiting for its few longest replies, on an idle server.
"""

from pathlib import Path

from pipeline import files
from pipeline.records import Share


def write_speed(out: Path, share: Share, tokens_per_second: float) -> None:
    """Each rank has a file of its own, which its next run replaces."""
    body = {"tokens_per_second": tokens_per_second, "world_size": share.world_size}
    files.write_json(out / f".speed-{share.rank}-of-{share.world_size}.json", files.with_checksum(body))


def read_speed(out: Path) -> float | None:
    """Tokens per second, summed over the ranks of the latest run."""
    paths = sorted(out.glob(".speed-*.json"), key=lambda path: path.stat().st_mtime_ns)
    ranks = [body for path in paths if (body := files.read_checked(path))]
    return sum(rank["tokens_per_second"] for rank in ranks if rank["world_size"] == ranks[-1]["world_size"]) or None
