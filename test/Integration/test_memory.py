"""Results depend on no stale byte, thread count or batch, and offsets have 64 bits."""

from dataclasses import replace

import c_api
import numpy as np
import oracle
import pytest
from harness import REAL_GPU, assert_same_bits, cases, compile_ir
from ir_builder import DTYPES, Function
from layers import Layer
from numpy.testing import assert_array_equal

BF16 = np.dtype(DTYPES["bf16"])


def run_on_zeros_and_on_ones(module, tensors):
    plain = module.upload(tensors)
    pairs = [
        [module.run(buffers, fill=fill) for fill in (0, 0xFF)]
        for buffers in (plain, module.pack_all(plain))
    ]
    return pairs, module.download(plain)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@cases("returned", {"fused": (), "all_returned": ("rows", "active", "down", "counts", "slots")})
def test_stale_memory_changes_nothing(moe_run, dtype, returned):
    layer = Layer(27, 21, 3, 1, dtype=dtype, routing="ids", bias=True, results=("y", *returned))
    tensors = layer.grouped([1, 0, 17], empty=1)
    module = compile_ir(moe_run, layer.ir)
    pairs, inputs = c_api.isolate(module, run_on_zeros_and_on_ones, tensors)
    for on_zeros, on_ones in pairs:
        assert_same_bits(on_ones, on_zeros)
        oracle.assert_close(on_ones["y"], oracle.evaluate(layer, tensors)["y"])
    assert_same_bits(inputs, tensors)


def dispatch_and_combine(module, tokens, ends):
    """Only the first and the last token are written and read."""
    x = module.allocate((tokens, ends.shape[1]), BF16)
    module.write(x[0], ends[0])
    module.write(x[-1], ends[1])
    routes = {"ids": np.int32([1, 0]), "weights": np.float32([0.25, 0.5])}
    routes = {name: np.tile(row, (tokens, 1)) for name, row in routes.items()}
    call, results = module.prepare({"x": x} | module.upload(routes), fill=None)
    module.complete(call)
    return {name: np.vstack([module.read(b[0]), module.read(b[-1])]) for name, b in results.items()}


def test_dispatch_and_combine_pass_2_to_the_31_elements(moe_run):
    if moe_run.target == "cuda" and not REAL_GPU:
        pytest.skip("too slow to emulate; the next tests reach such offsets in lazy memory")
    tokens, f = 2**18 + 1, Function()
    x, ids = f.argument("x", (None, 4096), "bf16"), f.argument("ids", (None, 2), "i32")
    rows, _, slots = f.dispatch(x, ids, 2)
    y = f.combine(rows, slots, f.argument("weights", (None, 2), "f32"))
    module = compile_ir(moe_run, f.finish(y=y, rows=rows, slots=slots))
    ends = np.random.default_rng(0).standard_normal((2, 4096)).astype(BF16)
    results = c_api.isolate(module, dispatch_and_combine, tokens, ends)
    assert results["slots"].tolist() == [[tokens, 0], [2 * tokens - 1, tokens - 1]]
    assert_array_equal(results["rows"], ends)
    assert_array_equal(results["y"], (0.75 * ends.astype(float)).astype(BF16))


def run_on_last_row(module, name, count, row, others):
    """The argument `name` has `count` rows or experts, of which only the last is written."""
    whole = module.allocate((count, *row.shape), row.dtype)
    module.write(whole[-1], row)
    buffers = module.upload(others)
    packed = module.pack(name, whole[-1], count - 1) if module.arguments[name].packed[0] else whole
    return [module.run(buffers | {name: buffer})["y"] for buffer in (whole, packed)]


def test_combine_reads_a_row_past_2_to_the_31_elements(moe_run):
    count, f = 2**19 + 2, Function()
    y = f.combine(f.argument("rows", (None, 4096), "bf16"), f.argument("slots", (None, 2), "i32"))
    module = compile_ir(moe_run, f.finish(y=y))
    row = np.random.default_rng(0).standard_normal(4096).astype(BF16)
    slots = {"slots": np.int32([[-1, count - 1]])}
    for y in c_api.isolate(module, run_on_last_row, "rows", count, row, slots):
        assert_array_equal(y, [row])


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_matmul_reads_weights_past_2_to_the_31_elements(moe_run, layout):
    experts, size, f = 2**13 + 2, 512, Function()
    rows, w = (
        f.argument("rows", (None, size), "bf16"),
        f.argument("w", (experts, size, size), "bf16"),
    )
    y = f.expert_matmul(rows, w, f.argument("counts", [experts], "i32"), layout=layout)
    module = compile_ir(moe_run, f.finish(y=y))
    rng = np.random.default_rng(0)
    matrix, rows = (rng.standard_normal((n, size)).astype(BF16) for n in (size, 7))
    others = {"rows": rows, "counts": np.int32([0] * (experts - 1) + [7])}
    expected = rows.astype(float) @ (matrix.T if layout == "out_in" else matrix).astype(float)
    for y in c_api.isolate(module, run_on_last_row, "w", experts, matrix, others):
        oracle.assert_close(y, expected)


def run_on_view(module, tensors, stride):
    x = tensors["x"]
    memory = module.allocate([stride + x.shape[1]], x.dtype)
    view = c_api.Buffer(memory.address, x.shape, x.dtype, stride)
    for i, row in enumerate(x):
        module.write(view[i], row)
    buffers = module.upload(tensors)
    refusals = [
        c_api.status_of(module.run, buffers | {"x": replace(view, **change)})
        for change in ({"row_stride": 2**62}, {"shape": (2**62, x.shape[1])})
    ]
    return module.run(buffers | {"x": view}), module.run(buffers), refusals


def test_rows_may_be_2_to_the_31_elements_apart_but_not_2_to_the_63_bytes(moe_run):
    layer = Layer(hidden=64, dtype="bf16", shared_width=16)
    module, tensors = compile_ir(moe_run, layer.ir), layer.random(2)
    strided, dense, refusals = c_api.isolate(module, run_on_view, tensors, 2**31 + 64)
    oracle.assert_matches(layer, tensors, strided)
    assert_same_bits(strided, dense)
    for status in refusals:
        assert status.code == c_api.INVALID_ARGUMENT
        assert "'x'" in status.message and str(2**62) in status.message


REPEATED = Layer(72, 40, 8, 4, dtype="bf16", results=("y", "ids", "weights", "counts"))


def run_repeatedly(module, tensors, count):
    plain = module.upload(tensors)
    layouts = [plain, module.pack_all(plain)] if module.device.type == c_api.CPU else [plain]
    first_token = module.upload({"x": tensors["x"][:1]})
    return [
        ([module.run(b, threads=(1, 8)[i % 2]) for i in range(count)], module.run(b | first_token))
        for b in layouts
    ]


def test_every_run_and_thread_count_gives_the_same_bits(moe_run):
    module, tensors = compile_ir(moe_run, REPEATED.ir), REPEATED.random(512)
    for runs, alone in c_api.isolate(module, run_repeatedly, tensors, 20):
        oracle.assert_matches(REPEATED, tensors, runs[0])
        for results in runs[1:]:
            assert_same_bits(results, runs[0])
        routes = ("ids", "weights")
        assert_same_bits({n: alone[n] for n in routes}, {n: runs[0][n][:1] for n in routes})


def run_once(module, tensors):
    return module.run(module.upload(tensors))


@pytest.mark.parametrize("target", ["cuda"])
def test_order_of_blocks_and_warps_changes_no_bit(moe_run):
    module, tensors = compile_ir(moe_run, REPEATED.ir), REPEATED.random(512)
    first, *others = (
        c_api.isolate(module, run_once, tensors, emulate=options)
        for options in [(), ("--seed", 1), ("--seed", 2)]
    )
    for results in others:
        assert_same_bits(results, first)
