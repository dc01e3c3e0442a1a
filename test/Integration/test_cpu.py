"""Every path of the CPU's products, on each instruction set, whether or not the host has it."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import oracle
import pytest
from harness import CPU_FLAGS, cases, compile_ir, find_program, run_both_ways
from ir_builder import DTYPES
from layers import Layer
from stages import Matmul, OuterProduct

INPUTS = Path(__file__).parent / "Inputs"
NEEDED_FLAG = {
    "cpu:avx2": "avx2",
    "cpu:avx512": "avx512vl",
    "cpu:avx512bf16": "avx512_bf16",
    "cpu:amx": "amx_bf16",
    "cpu:neon": "asimd",
}

# Up to 4 rows have a kernel of their own in place, 12 or 32 fill a tile, and 192 a block.
EVERY_HEIGHT = [1, 2, 3, 4, 0, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 17, 32, 33, 193, 400]
SOME_HEIGHTS = [2, 7, 0, 197]


@dataclass
class Case:
    """`assert_matches` takes what `draw` gave, and the results of some runs."""

    ir: str
    draw: Callable
    assert_matches: Callable


def with_groups(sizes, hidden, width, **options):
    layer = Layer(hidden, width, len(sizes), 1, routing="ids", **options)
    return Case(layer.ir, partial(layer.grouped, sizes, 3), partial(oracle.assert_matches, layer))


def with_router(tokens, **options):
    layer = Layer(**options, results=("y", "ids", "weights", "counts"))
    return Case(layer.ir, partial(layer.random, tokens), partial(oracle.assert_matches, layer))


def with_stage(stage):
    return Case(stage.ir, partial(stage.draw, [2, 37, 0, 701]), stage.assert_matches)


# A depth over 1024 takes several passes, and over 6200 the rows are not kept packed.
BF16_CASES = {
    "bf16_every_height": with_groups(EVERY_HEIGHT, 77, 45, dtype="bf16", bias=True),
    "bf16_deep_in_out": with_groups(
        SOME_HEIGHTS, 1100, 40, dtype="bf16", layout="in_out", projections="interleaved"
    ),
    "bf16_very_deep": with_groups(SOME_HEIGHTS, 6211, 19, dtype="bf16"),
    "bf16_router": with_router(
        50, hidden=96, width=64, experts=40, k=4, dtype="bf16", score="sigmoid",
        selection_bias=True, groups=4, keep=2, renormalize="sum", shared_width=33,
    ),
    "bf16_outer_product": with_stage(OuterProduct(4, 2, 109, 45, ("bf16",) * 3, onto="f32")),
    "bf16_plus_with_sums": with_stage(
        Matmul(4, None, 45, 109, "bf16", (("pair", "bf16"), ("sums", "f32")), products="plus")
    ),
}  # fmt: skip
CASES = BF16_CASES | {
    "mixed_outer_product": with_stage(OuterProduct(4, None, 19, 72, ("f16", "f32", "f32"))),
    "f32_every_height": with_groups(EVERY_HEIGHT, 77, 45, activation="unusual"),
    "f16_deep": with_groups(SOME_HEIGHTS, 1030, 35, dtype="f16", projections="concatenated"),
}
HOST_CASES = {
    f"{dtype}_{layout}_{name}": with_groups(sizes, hidden, width, dtype=dtype, layout=layout)
    for dtype in ("f32", "bf16", "f16")
    for layout in ("out_in", "in_out")
    for name, (sizes, hidden, width) in {
        "every_height_deep": (EVERY_HEIGHT, 1061, 96),
        "very_deep": (SOME_HEIGHTS, 6208, 67),
    }.items()
}


def verify(moe_run, case, *options):
    module, tensors = compile_ir(moe_run, case.ir), case.draw()
    case.assert_matches(tensors, *run_both_ways(moe_run, module, tensors, *options))


@pytest.mark.parametrize("target", ["cpu"])
@cases("case", HOST_CASES)
def test_heights_and_depths(moe_run, case):
    verify(moe_run, case, "--threads", 3)


@pytest.mark.parametrize("target", [t for t, flag in NEEDED_FLAG.items() if flag in CPU_FLAGS])
@cases("case", CASES)
def test_instruction_sets_of_the_host(moe_run, case):
    verify(moe_run, case)


def read_signature(module):
    """The manifest's entry for the only function, from a shared object or LLVM's text."""
    text = module.read_bytes().replace(rb"\22", b'"').decode("latin-1")
    manifest, _ = json.JSONDecoder().raw_decode(text, text.index('{"abi"'))
    return manifest["functions"][0]


def run_driver(command, signature, tensors, packed):
    """Speaks the protocol of Inputs/Driver.c. Gives the results and the emulated products."""
    arrays = [tensors[argument["name"]] for argument in signature["arguments"]]
    results = {}
    for result in signature["results"]:
        shape = list(result["shape"])
        if rows := result.get("rows"):
            shape[0] = rows["times"] * len(arrays[rows["argument"]])
        results[result["name"]] = np.empty(shape, DTYPES[result["dtype"]])

    request = [np.int64([packed, len(arrays), len(results)])]
    for array, argument in zip(arrays, signature["arguments"], strict=True):
        matrices = len(array) if array.ndim == 3 else 1
        header = [array.nbytes, len(array), array[0].size, matrices, argument["packed_bytes"]]
        request += [np.int64(header), array]
    request.append(np.int64([result.nbytes for result in results.values()]))
    stdin = b"".join(part.tobytes() for part in request)
    process = subprocess.run(command, input=stdin, capture_output=True, timeout=600)
    assert process.returncode == 0, process.stderr.decode()

    offset = 0
    for name, empty in results.items():
        flat = np.frombuffer(process.stdout, empty.dtype, empty.size, offset)
        results[name], offset = flat.reshape(empty.shape), offset + empty.nbytes
    return results, np.frombuffer(process.stdout, np.int64, offset=offset).item()


def link_driver(tool, output, *arguments):
    flags = ["-O2", "-ffreestanding", "-fno-stack-protector", "-nostdlib", "-fuse-ld=lld"]
    include = Path(__file__).parents[2] / "include"
    tool(
        find_program("clang-22"),
        *flags,
        "-I",
        include,
        INPUTS / "Driver.c",
        *arguments,
        "-o",
        output,
    )
    return output


@pytest.mark.parametrize("target", ["cpu:neon"])
@cases("case", CASES)
def test_neon_under_qemu(tool, moe_run, tmp_path, case):
    qemu, triple = find_program("qemu-aarch64"), "--target=aarch64-linux-gnu"
    code, compiled = compile_ir(moe_run, case.ir, "layer.ll", "--emit=llvm"), tmp_path / "layer.o"
    # The IR is optimised already, so only the back end runs, as in moe-compile.
    back_end_only = ["-O2", "-Xclang", "-disable-llvm-passes", "-ffp-contract=off"]
    tool(find_program("clang-22"), triple, *back_end_only, "-c", code, "-o", compiled)
    driver = link_driver(tool, tmp_path / "driver", triple, "-static", compiled)
    # The oldest cores with NEON, so that a newer instruction is an error.
    command, tensors = [qemu, "-cpu", "cortex-a53", driver], case.draw()
    runs = [run_driver(command, read_signature(code), tensors, packed)[0] for packed in (1, 0)]
    case.assert_matches(tensors, *runs)


needs_all_but_tiles = pytest.mark.skipif(
    "avx512_bf16" not in CPU_FLAGS, reason="AMX code also needs AVX512-BF16, which this host lacks"
)


@needs_all_but_tiles
@pytest.mark.parametrize("target", ["cpu:amx"])
@cases("case", BF16_CASES)
def test_amx_with_its_tile_instructions_emulated(tool, moe_run, tmp_path, case):
    module, tensors = compile_ir(moe_run, case.ir), case.draw()
    driver = link_driver(tool, tmp_path / "driver", INPUTS / "EmulateTiles.c", module)
    for packed in (1, 0):
        results, products = run_driver([driver], read_signature(module), tensors, packed)
        case.assert_matches(tensors, results)
        assert products > 0 or "amx_bf16" in CPU_FLAGS


@needs_all_but_tiles
@pytest.mark.skipif("amx_bf16" in CPU_FLAGS, reason="this host runs tile instructions itself")
@pytest.mark.parametrize("target", ["cpu:amx"])
@cases(
    "old, new, message",
    {
        "reserved_byte": ("<i8 1, i8 0, i8 0,", "<i8 1, i8 0, i8 1,", "reserved"),
        "long_row": ("i8 0, i8 64, i8 0, i8 64", "i8 0, i8 68, i8 0, i8 64", "too large"),
        "short_tile": ("i8 0, i8 16, i8 16", "i8 0, i8 15, i8 16", "shapes"),
        "unconfigured": ("<i8 1, i8 0, i8 0,", "<i8 0, i8 0, i8 0,", "not configured"),
        "unreleased": (
            "call void @llvm.x86.tilerelease()",
            "call void @llvm.donothing()",
            "release",
        ),
    },
)
def test_tile_emulation_is_strict(tool, moe_run, tmp_path, old, new, message):
    case = with_groups([20], 32, 32, dtype="bf16", activation="relu")
    code = compile_ir(moe_run, case.ir, "layer.ll", "--emit=llvm")
    assert old in code.read_text()
    code.write_text(code.read_text().replace(old, new))
    compiled, features = tmp_path / "layer.o", ["-march=cooperlake", "-mamx-tile", "-mamx-bf16"]
    tool(find_program("clang-22"), "-O1", *features, "-c", code, "-o", compiled)
    driver = link_driver(tool, tmp_path / "driver", "-static", INPUTS / "EmulateTiles.c", compiled)
    with pytest.raises(AssertionError, match=message):
        run_driver([driver], read_signature(code), case.draw(), packed=1)
