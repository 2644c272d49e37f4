"""`Product`: a table or a model that a job has made, with how it was found and how it did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from calib.files import PathLike
from calib.findings import Finding
from calib.quantize.job import Job
from calib.quantize.qdq_model import QdqModel
from calib.quantize.result import Outcome, StepRow
from calib.quantize.sensitivity import sensitivity
from calib.quantize.steps.step import Candidate, Trial
from calib.table.table import Table

Content = TypeVar("Content", Table, QdqModel)


@dataclass(frozen=True)
class Found:
    """What a search ended with, and all that it tried."""

    trial: Trial
    steps: Sequence[StepRow]

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate

    @property
    def start(self) -> Trial:
        """The trial of the plain method that the search went on from."""
        return self.trial.lineage[0]


@dataclass(frozen=True)
class Product(Generic[Content]):
    """`found` is None if there was no search. One that `is_refused` is too poor to be written."""

    content: Content
    outcome: Outcome
    found: Found | None = None
    findings: Sequence[Finding] = ()
    is_refused: bool = False
    # How many samples it was judged on that had no part in the search.
    held_out: int = 0

    @property
    def passed(self) -> bool:
        return not (self.is_refused or self.outcome.missed)

    def written(self, path: PathLike | None) -> "Product[Content]":
        """Writes it, if there is a `path` and it is not refused."""
        if path is None or self.is_refused:
            return self
        self.content.write(path)
        return replace(self, outcome=replace(self.outcome, path=Path(path)))

    def with_sensitivity(self, job: Job) -> "Product[Content]":
        if self.outcome.evaluation and not self.outcome.quantized_layers:
            return self
        task, decode = job.rules.task, job.rules.decode
        ranked = sensitivity(
            job.model, self.content, job.dataset, task=task, decode=decode, device=job.device
        )
        return replace(self, outcome=replace(self.outcome, sensitivity=ranked.to_frame().to_dict("records")))
