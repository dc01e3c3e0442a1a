"""Outer products and the forms of a matmul stage that a backward pass uses, against numpy."""

import c_api
import numpy as np
import pytest
from harness import assert_same_bits, cases, compile_ir
from stages import Matmul, OuterProduct
from test_routing import assert_fault_is_an_empty_route

F32, BF16, F16 = (("f32",) * 3, ("bf16",) * 3, ("f16",) * 3)

# The sizes of five groups, and the dead rows after them.
GROUPS = [
    ([1, 0, 33, 4, 70], 3),
    ([0, 2, 701, 0, 17], 0),
    ([0, 0, 0, 0, 0], 5),
    ([0, 0, 0, 0, 0], 0),
]
DENSE = [([701], 0), ([3], 0), ([0], 0)]

STAGES = {
    "outer_odd": OuterProduct(5, None, 109, 45, F32, margin=3),
    "outer_gathers_lhs": OuterProduct(5, 2, 128, 64, BF16, side="lhs"),
    "outer_gathers_rhs_onto": OuterProduct(5, 3, 37, 83, ("bf16", "bf16", "f32"), onto="f32"),
    "outer_f16_onto_bf16": OuterProduct(5, None, 24, 9, F16, onto="bf16", margin=8),
    "outer_router": OuterProduct(None, None, 12, 200, ("f32", "bf16", "bf16")),
    "outer_bias": OuterProduct(5, 2, 1, 72, ("f32", "bf16", "f32")),
    "saves_both_products": Matmul(
        5, 2, 64, 72, "bf16", (("whole", "bf16"),) * 3, "out_in", "two", zero_dead_rows=True
    ),
    "activation_gradient": Matmul(
        5, 2, 72, 128, "bf16", (("pair", "bf16"), ("whole", "bf16"), ("sums", "f32"))
    ),
    "interleaved_odd": Matmul(
        5, 3, 45, 77, "f32", (("sums", "f32"), ("pair", "f32"), ("sums", "f32")),
        products="two", interleaved=True, zero_dead_rows=True,
    ),
    "plus": Matmul(5, None, 72, 40, "bf16", (("whole", "bf16"),), products="plus"),
    "plus_dense_mixed": Matmul(
        None, None, 37, 33, "f32", (("pair", "f16"), ("sums", "f32")), "out_in", "plus", "bf16"
    ),
}  # fmt: skip


def run_every_way(module, draws):
    """For each draw and layout of the weights, the results on several numbers of threads."""
    is_cpu = module.device.type == c_api.CPU
    runs = []
    for tensors in draws:
        plain = module.upload(tensors)
        layouts = [plain, module.pack_all(plain)] if is_cpu else [plain]
        counts = (1, 2, 7) if is_cpu else (0,)
        runs.append([[module.run(b, threads=threads) for threads in counts] for b in layouts])
    return runs


def verify(moe_run, stage, groups):
    """The workspace and the results start as NaN."""
    draws = [stage.draw(sizes, dead) for sizes, dead in groups]
    module = compile_ir(moe_run, stage.ir)
    for tensors, layouts in zip(draws, c_api.isolate(module, run_every_way, draws), strict=True):
        for first, *others in layouts:
            stage.assert_matches(tensors, first)
            for results in others:
                assert_same_bits(results, first)


@cases("stage", STAGES)
def test_ragged_skewed_and_empty_groups(moe_run, stage):
    verify(moe_run, stage, GROUPS if stage.experts else DENSE)


@pytest.mark.parametrize("target", ["cpu"])
@cases(
    "stage, sizes",
    {
        "streamed_result": (OuterProduct(2, None, 700, 1552, F32), [700, 0]),
        "streamed_bf16_result": (OuterProduct(3, 1, 700, 1024, BF16), [5, 0, 700]),
        "deep_plus": (
            Matmul(2, None, 700, 600, "f32", (("sums", "f32"),), products="plus"), [200, 9]
        ),
        "very_deep_plus": (
            Matmul(2, None, 3101, 40, "bf16", (("whole", "f32"),), products="plus"), [3, 30]
        ),
    },
)  # fmt: skip
def test_sizes_beyond_the_caches(moe_run, stage, sizes):
    verify(moe_run, stage, [(sizes, 3)])


def test_outer_product_reports_a_bad_count(moe_run):
    stage = OuterProduct(3, None, 8, 16, F32)
    module, tensors = compile_ir(moe_run, stage.ir), stage.draw([2, 3, 1], dead=0)
    for counts, place in [([2, -1, 3], 1), ([2, 3, 2], 2)]:
        faulty = np.int32(counts)
        clean = faulty * (np.arange(3) != place)
        runs = (tensors | {"counts": faulty}, tensors | {"counts": clean})
        message = f"a group's count of {counts[place]} is out of range"
        assert_fault_is_an_empty_route(moe_run, module, *runs, message)
