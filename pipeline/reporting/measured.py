"""The result of `measure --json`, read for the report."""

import json
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.core.errors import UsageError

MAX_BYTES = 1 << 20  # a result takes a few kilobytes


class Acceptance(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    accept_length: float = Field(gt=0)
    interval: tuple[float, float] | None = None
    replies: int | None = None


class Measured(Acceptance):
    datasets: dict[str, Acceptance] = {}
    prompt_lengths: dict[str, Acceptance] = {}
    parts: dict[str, Acceptance] = {}
    left_out: dict[str, int] = {}
    weakest: list[str] = []
    speed_up: float | None = None
    near_one: bool = False

    @property
    def groups(self) -> dict[str, dict[str, Acceptance]]:
        """By heading, the figures to plot."""
        groups: dict[str, dict[str, Acceptance]] = {
            "overall": {"all replies": self},
            "by dataset": self.datasets,
            "by prompt tokens": self.prompt_lengths,
            "by part": self.parts,
        }
        return {heading: group for heading, group in groups.items() if group}

    @property
    def highest(self) -> float:
        figures = [figure for group in self.groups.values() for figure in group.values()]
        return max(max(figure.accept_length, *(figure.interval or (0, 0))) for figure in figures)


def read_measured(path: Path) -> Measured:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise _refusal(path, "it is larger than 1 MB")
        return Measured.model_validate(json.loads(data))
    except OSError as error:
        raise UsageError(f"Cannot read --measured {path}: {error.strerror}. Check the path.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise _refusal(path, f"{'.'.join(map(str, first['loc'])) or 'the top level'}: {first['msg']}") from None
    except (ValueError, RecursionError):
        raise _refusal(path, "it is not JSON") from None


def _refusal(path: Path, why: str) -> UsageError:
    return UsageError(
        f"--measured {path} is not a result of `measure` ({why}). "
        "Write it with `python -m pipeline.measure ... --json > FILE`."
    )
