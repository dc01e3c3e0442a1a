"""Judges gradients by central differences of an f64 function."""

import ml_dtypes
import numpy as np

STEP = 1e-6


def is_float(array):
    return not np.issubdtype(array.dtype, np.integer)


def assert_gradients(evaluate, tensors, results):
    """`evaluate` maps f64 tensors to named results, each of which `tensors` has a `grad.` for.

    Along a random direction, an error of e in a gradient shows as about the length of e. That may
    be 1e-4 of the gradient's length in f32, and eight last places of the narrowest type otherwise.
    """
    narrowest = max(float(ml_dtypes.finfo(t.dtype).eps) for t in tensors.values() if is_float(t))
    tolerance = max(1e-4, 8 * narrowest)
    wide = {name: t.astype(float) if is_float(t) else t for name, t in tensors.items()}
    given = {name.removeprefix("grad."): t for name, t in wide.items() if name.startswith("grad.")}
    point = {name: t for name, t in wide.items() if not name.startswith("grad.")}

    def loss(name, change):
        values = evaluate(point | {name: point[name] + change})
        return sum(np.vdot(values[result], gradient) for result, gradient in given.items())

    rng = np.random.default_rng(0)
    names = [name.removeprefix("grad.") for name in results if name.startswith("grad.")]
    assert names
    for name in names:
        gradient = results[f"grad.{name}"].astype(float)
        assert gradient.shape == point[name].shape, name
        noise = 1e-6 * max(np.linalg.norm(t) for t in given.values())
        for direction in rng.standard_normal((2, *gradient.shape)):
            slope = (loss(name, STEP * direction) - loss(name, -STEP * direction)) / (2 * STEP)
            error = abs(np.vdot(gradient, direction) - slope)
            assert error <= tolerance * np.linalg.norm(gradient) + noise, (name, slope, error)
