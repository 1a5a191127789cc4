"""The best speed that the latest run kept up. OUT stores it for the forecast.

The speed cannot be worked out from stored rows. A short trial run spends most of its time waiting for its few longest
replies, while the server is almost idle.
"""

from dataclasses import dataclass
from pathlib import Path

from pipeline.core import files
from pipeline.core.records import Share


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    world_size: int


def write_speed(out: Path, share: Share, tokens_per_second: float) -> None:
    """Record a rank's speed. Each rank has a file of its own, which the next run of that rank replaces."""
    body = {"tokens_per_second": tokens_per_second, "world_size": share.world_size}
    files.write_json(out / f".speed-{share.rank}-of-{share.world_size}.json", files.with_checksum(body))


def read_speed(out: Path) -> Speed | None:
    """Return the speed of the latest run, summed over its ranks, or None if no run has recorded a speed."""
    oldest_first = sorted(files.matching(out, ".speed-*.json"), key=lambda path: path.stat().st_mtime_ns)
    ranks = [body for path in oldest_first if (body := files.read_checked(path))]
    if not ranks:
        return None
    world_size = ranks[-1]["world_size"]
    return Speed(sum(rank["tokens_per_second"] for rank in ranks if rank["world_size"] == world_size), world_size)
