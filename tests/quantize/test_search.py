"""Which steps the search keeps, when its algorithms and their scores are scripted."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from calib.graph.load import load_model
from calib.quantize import search
from calib.quantize.plan.plan import Plan
from calib.quantize.prepare import prepare
from calib.quantize.reference import Reference
from calib.quantize.steps.algorithm import Context
from calib.quantize.steps.validation import Score

# On eight batches, these losses are worse than a loss of 1 by 1.5 standard errors, and by 4.
LEANING, WORSE = [0.9, 1.4], [1.1, 1.7]


@pytest.fixture
def kept(net, monkeypatch):
    """The steps that stay, of a method whose loss is 1, a step that is never dropped by itself, and a fit."""
    monkeypatch.setattr(search, "ON_ACTIVATIONS", {"equalization": lambda each, _: replace(each)})
    monkeypatch.setattr(search, "ON_WEIGHTS", {"weights": lambda each, _: replace(each, is_fitted=True)})

    def run(samples, equalized, fitted):
        losses = [np.resize(np.float64(each), 8) for each in (1, equalized, fitted)]
        scores = (Score(0, None, each, each) for each in losses)
        validation = SimpleNamespace(score=lambda _: next(scores), tidy=lambda: None)
        context = Context(None, SimpleNamespace(samples=samples), None, validation)
        scripted = search.Search(prepare(Reference(load_model(net), [])), context, None)
        final = scripted.improved(scripted.best_plain({"mse": Plan({})}), None)
        return [step.name for step in final.lineage]

    return run


def test_a_fit_that_only_leans_the_wrong_way_is_kept_if_it_had_enough_samples(kept):
    assert kept(samples=32, equalized=1, fitted=LEANING) == ["mse", "equalization", "weights"]
    assert kept(samples=31, equalized=1, fitted=LEANING) == ["mse", "equalization"]


def test_a_fit_that_is_clearly_worse_is_dropped(kept):
    assert kept(samples=32, equalized=1, fitted=WORSE) == ["mse", "equalization"]


def test_a_fitted_result_gives_way_to_the_plain_method_only_if_it_is_clearly_worse(kept):
    """Each time the fit beats the step before it."""
    assert kept(samples=32, equalized=2, fitted=WORSE) == ["mse"]
    assert kept(samples=32, equalized=2, fitted=LEANING) == ["mse", "equalization", "weights"]
    assert kept(samples=31, equalized=2, fitted=LEANING) == ["mse"]
