"""The shape that every algorithm has: it takes a candidate, and proposes a better one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from calib.graph.model import Model
from calib.quantize.plan.plan import Plan
from calib.quantize.steps.objective import Objective
from calib.quantize.steps.probe import PROBE_SAMPLES, Prober
from calib.quantize.steps.validation import Validation
from calib.runtime.dataset import Dataset
from calib.runtime.device import Device
from calib.stats.histogram import Histogram


@dataclass(frozen=True, eq=False)
class Candidate:
    """A float model and the plan that quantizes it. Until it `is_fitted`, the model computes what the user's does."""

    model: Model
    plan: Plan
    is_fitted: bool = False


@dataclass(frozen=True)
class Context:
    """`data` is to fit on. `validation` has other samples, and is only to choose among candidates."""

    device: Device
    data: Dataset
    objective: Objective
    validation: Validation
    # Of the user's own tensors, over more samples than `data` holds. Only `run` has them.
    histograms: Mapping[str, Histogram] | None = None

    def prober(self, candidate: Candidate, samples: int = PROBE_SAMPLES) -> Prober:
        batches = (self.data[index] for index in range(self.data.count_for(samples)))
        return Prober(candidate.model, self.objective, batches)


# One that has nothing to offer returns the candidate that it was given.
Algorithm = Callable[[Candidate, Context], Candidate]
