"""A peer gets a time only if it computes the layer."""

from dataclasses import replace

import numpy as np
import pytest
from bench.cases import MODELS, Layer
from bench.peers import Settings
from bench.peers.pytorch_training import Step
from bench.peers.weights import Weights
from bench.peers.worker import load_peer, measure


def small_weights(monkeypatch, name, training=False):
    monkeypatch.setitem(MODELS, name, replace(MODELS[name], hidden=48, width=24))
    return Weights(Layer(name, "f32", training=training))


@pytest.mark.parametrize("name", MODELS)
def test_transformers_agrees_with_the_plain_loop(monkeypatch, name):
    weights = small_weights(monkeypatch, name)
    timing = measure(load_peer("eager", weights, Settings(threads=1)), weights, 5, seconds=0)
    assert timing.reason is None
    assert timing.median_ms > 0


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_result_gets_no_time(monkeypatch, factor):
    weights = small_weights(monkeypatch, "qwen3")
    peer = load_peer("eager", weights, Settings(threads=1))
    right = peer.to_numpy
    peer.to_numpy = lambda result: factor * right(result)
    timing = measure(peer, weights, 5, seconds=0)
    assert timing.median_ms is None
    assert "wrong result" in timing.reason


@pytest.mark.parametrize("name", ["granite", "qwen3"])
@pytest.mark.parametrize("wrong", [None, "y", "grad.x", "grad.router", "grad.gate_up", "grad.down"])
def test_a_step_gets_a_time_only_if_every_gradient_is_right(monkeypatch, name, wrong):
    def scale_one(step):
        return {key: (1.01 if key == wrong else 1) * value for key, value in right(step).items()}

    right, weights = Step.__call__, small_weights(monkeypatch, name, training=True)
    monkeypatch.setattr(Step, "__call__", scale_one)
    timing = measure(load_peer("grouped_mm", weights, Settings(threads=1)), weights, 5, seconds=0)
    assert timing.reason == (wrong and f"wrong {wrong}, with a relative error of 0.01")
    assert (timing.median_ms is None) == bool(wrong)
