"""Runs a layer on a grid of ranks, and says what one rank makes of the same shards."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from differences import is_float
from harness import compile_ir


@dataclass(frozen=True)
class Grid:
    expert: int = 1
    tensor: int = 1
    sequence: bool = False
    fixed: int = 0

    def __str__(self):
        return (
            f"{self.expert}x{self.tensor}"
            + "-sequence" * self.sequence
            + "-fixed" * bool(self.fixed)
        )

    @property
    def ranks(self):
        return self.expert * self.tensor

    @property
    def options(self):
        return (
            *("--expert-parallel", self.expert, "--tensor-parallel", self.tensor),
            *["--sequence-parallel"] * self.sequence,
            *["--fixed-tokens", self.fixed] * bool(self.fixed),
        )

    def compile(self, launcher, ir, *options):
        """Compiles once for all ranks, and gives a function like `moe_run` without the layer."""
        launcher = launcher.on(self.ranks)
        name = "".join(map(str, [self, *options, ".so"]))
        module = compile_ir(launcher, ir, name, *self.options, *options)
        return lambda tensors, *more, **weights: launcher(module, tensors, *more, **weights)


def shard_by_shard(run, tensors, sizes, per_token, local):
    """Joins what `run` gives for each shard. Results in neither list are summed gradients."""
    ends = np.cumsum(sizes)
    shards = [
        run({n: t[end - size : end] if n in per_token else t for n, t in tensors.items()})
        for size, end in zip(sizes, ends, strict=True)
    ]

    def join(name, parts):
        if name in per_token:
            return np.concatenate(parts)
        return np.stack(parts) if name in local else sum(parts)

    return {name: join(name, [shard[name] for shard in shards]) for name in shards[0]}


def assert_agree(actual, expected):
    """Allows 1e-5 of a tensor's largest value, or four last places of the narrowest type."""
    assert actual.keys() == expected.keys()
    narrowest = max(float(ml_dtypes.finfo(t.dtype).eps) for t in expected.values() if is_float(t))
    for name, array in actual.items():
        wanted = expected[name].astype(float)
        assert array.shape == wanted.shape, name
        limit = max(1e-5, 4 * narrowest) * np.abs(wanted).max(initial=0) * is_float(array)
        np.testing.assert_allclose(
            array.astype(float), wanted, rtol=0, atol=limit, equal_nan=False, err_msg=name
        )
