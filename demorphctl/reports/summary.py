"""Totals over all cases of a report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from demorphctl.cases.verdict import Verdict
from demorphctl.decision.decision import Outcome, SearchMode


class CalibratedRate(NamedTuple):
    """A search mode with its calibrated false-lead rate: a hashable form of `ErrorRate`."""

    mode: SearchMode | None
    target: float
    measured: float
    interval: tuple[float, float]
    case_count: int
    basis: str


@dataclass
class ReportSummary:
    outcome_counts: Counter[Outcome] = field(default_factory=Counter)
    photo_counts_by_rate: Counter[CalibratedRate] = field(default_factory=Counter)
    """The number of photos searched at each rate. The verdicts of one batch can come from several calibrations."""
    alert_case_count: int = 0

    def add_verdict(self, verdict: Verdict) -> None:
        self.outcome_counts[verdict.outcome] += 1
        if verdict.alerts:
            self.alert_case_count += 1
        if verdict.thresholds and verdict.outcome is not Outcome.INCONCLUSIVE:
            rate = verdict.thresholds.false_lead_rate
            key = CalibratedRate(verdict.mode, rate.target, rate.measured, rate.interval, rate.cases, rate.basis)
            self.photo_counts_by_rate[key] += 1

    @property
    def lead_case_count(self) -> int:
        return self.outcome_counts[Outcome.TWO_LEADS] + self.outcome_counts[Outcome.ONE_LEAD]

    @property
    def expected_false_leads(self) -> float:
        """An upper bound on the expected number of false leads: it assumes that every search is non-mated."""
        return sum(rate.target * photo_count for rate, photo_count in self.photo_counts_by_rate.items())
