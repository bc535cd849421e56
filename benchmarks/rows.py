"""A timing beside its target, the floor that memory sets, and the baseline of NVIDIA's libraries."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

HEADING = (
    "| Model | Work | Unit | Measured | Target | Memory floor | Library baseline | Comparison | Verdict |"
)
failures: list[str] = []


@dataclasses.dataclass(frozen=True)
class Row:
    """Less is better in every row."""

    model: str
    work: str
    unit: str
    measured: float
    target: float
    memory_floor: float | None = None
    library_baseline: float | None = None
    comparison: float | None = None  # another measurement, which `work` names

    def __str__(self) -> str:
        values = self.measured, self.target, self.memory_floor, self.library_baseline, self.comparison
        figures = " | ".join("" if value is None else f"{value:.4g}" for value in values)
        verdict = "met" if self.measured <= self.target else f"{self.measured / self.target - 1:.1%} over"
        return f"| {self.model} | {self.work} | {self.unit} | {figures} | {verdict} |"


@contextlib.contextmanager
def may_fail(what: str) -> Iterator[None]:
    """Notes a failure and goes on, so that it costs no other row."""
    try:
        yield
    except Exception as error:
        failures.append(f"{what}: {type(error).__name__}: {error}")
        print(failures[-1], file=sys.stderr, flush=True)
