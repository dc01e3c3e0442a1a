"""How one check ended."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

OUT_OF_TIME = "time ran out"
DETAIL_CHARACTERS = 4000


class Status(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    NOT_RUN = "not run"


@dataclass
class Outcome:
    status: Status = Status.NOT_RUN
    detail: str = "not reached"
    data: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None


def passed(detail: str = "", **data: Any) -> Outcome:
    return Outcome(Status.PASSED, detail, data)


def failed(output: str) -> Outcome:
    return Outcome(Status.FAILED, output.strip()[-DETAIL_CHARACTERS:])
