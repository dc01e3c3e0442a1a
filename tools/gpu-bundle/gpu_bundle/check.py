"""Checks a layer at its full size, by comparing some of its rows with the CPU's.

The reference would take hours at these sizes. The CPU's kernels are tested against it, and moe-run
draws the same weights for every target.
"""

import tempfile
from pathlib import Path

import numpy as np
from bench.ours import CompiledLayer
from bench.peers.check import TOLERANCES, row_errors
from bench.peers.weights import Array, Weights
from safetensors.numpy import load_file, save_file

from gpu_bundle.cases import GpuCase
from gpu_bundle.jobs import shorter_timeout
from gpu_bundle.outcome import Outcome, failed, passed
from gpu_bundle.session import Session

COMPARED_TOKENS = 256
# Another target's router sums in another order, so at a near-tie it may choose another expert.
TOKENS_PER_TIE = 64

Tensors = dict[str, Array]


def _run_both(
    session: Session, compiled: CompiledLayer, inputs: Tensors, rows: Array
) -> tuple[Tensors, Tensors]:
    """The GPU's results on all rows, and the CPU's on `rows`."""

    def run(layer: Path, tensors: Tensors, *options: str) -> Tensors:
        with tempfile.TemporaryDirectory() as folder:
            given, output = (Path(folder, f"{name}.safetensors") for name in ("in", "out"))
            save_file(tensors, given)
            session.tools.run(layer, "--inputs", given, "--output", output, *options)
            return dict(load_file(output))

    with shorter_timeout(session.limits.timeout):
        results = run(compiled.path, inputs)
    some = {name: tensor[rows] for name, tensor in inputs.items()}
    return results, run(compiled.source, some, *compiled.layer.compile_options)


def find_gradient_fault(
    results: Tensors, expected: Tensors, rows: Array, tolerance: float
) -> str | None:
    """Only `rows` have a gradient of y, so the weights' gradients are those of these rows."""
    dx = np.zeros_like(results["grad.x"])
    dx[rows] = expected["grad.x"]
    for name, right in (expected | {"grad.x": dx}).items():
        if name.startswith("grad."):
            right = right.astype(np.float32)
            error = np.linalg.norm(results[name].astype(np.float32) - right)
            if not error <= tolerance * (norm := np.linalg.norm(right)):
                return f"{name} is {error:.2g} away from the CPU's, whose norm is {norm:.2g}"
    return None


def check_case(session: Session, case: GpuCase, compiled: CompiledLayer) -> Outcome:
    weights, tolerance = Weights(case.layer), TOLERANCES[case.layer.dtype]
    rows = np.linspace(0, case.tokens - 1, min(case.tokens, COMPARED_TOKENS), dtype=int)
    inputs = {"x": weights.draw_tokens(case.tokens)}
    if case.layer.training:
        inputs["grad.y"] = np.zeros_like(inputs["x"])
        inputs["grad.y"][rows] = weights.draw_tokens(len(rows))
    results, expected = _run_both(session, compiled, inputs, rows)

    if broken := np.count_nonzero(~np.isfinite(results["y"]).all(axis=1)):
        return failed(f"{broken} of {case.tokens} rows are not finite")
    errors = row_errors(results["y"][rows], expected["y"])
    wrong = rows[~(errors <= tolerance)]
    detail = f"{len(wrong)} of {len(rows)} rows differ from the CPU's, from {wrong[:8].tolist()} on"
    if len(wrong) > len(rows) // TOKENS_PER_TIE:
        return failed(f"{detail}, with relative errors up to {errors.max():.2g}")

    if case.layer.training:
        if len(wrong):  # They would spoil the gradients of the experts that they went to.
            inputs["grad.y"][wrong] = 0
            results, expected = _run_both(session, compiled, inputs, rows)
        if fault := find_gradient_fault(results, expected, rows, tolerance):
            return failed(fault)
    return passed(detail if len(wrong) else "")
