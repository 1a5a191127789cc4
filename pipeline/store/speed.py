"""The best speed that the latest run held, kept in OUT for the forecast.

Stored rows cannot give it: a trial spends most of its time waiting for its few longest replies, on an idle server.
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
    """Each rank has a file of its own, which its next run replaces."""
    body = {"tokens_per_second": tokens_per_second, "world_size": share.world_size}
    files.write_json(out / f".speed-{share.rank}-of-{share.world_size}.json", files.with_checksum(body))


def read_speed(out: Path) -> Speed | None:
    """Summed over the ranks of the latest run."""
    oldest_first = sorted(files.matching(out, ".speed-*.json"), key=lambda path: path.stat().st_mtime_ns)
    ranks = [body for path in oldest_first if (body := files.read_checked(path))]
    if not ranks:
        return None
    world_size = ranks[-1]["world_size"]
    return Speed(sum(rank["tokens_per_second"] for rank in ranks if rank["world_size"] == world_size), world_size)
