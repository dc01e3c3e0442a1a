"""Compiles LLVM IR for the GPU and for the host, and compares the results bit for bit.

This covers the instructions that LLVM picks, with an oracle that knows no PTX.
"""

import ctypes
import itertools
import re
import subprocess

import numpy as np
import pytest
from emulation import run_kernel
from ml_dtypes import bfloat16

THREADS = 4096
FLOATS = {"half": np.float16, "bfloat": bfloat16, "float": np.float32, "double": np.float64}
WIDTHS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "i1": 1}

# A case is a list of instructions on %a, %b and %c of type T, which has N bits. It starts with
# the type of its result. Its instructions' results are $0, $1 and so on.
INTEGER_CASES = [
    *(f"T; {op} T %a, %b" for op in ["add", "sub", "mul", "and", "or", "xor"]),
    *(f"T; and T %b, LAST; {op} T %a, $0" for op in ["shl", "lshr", "ashr"]),
    *(f"T; lshr T %b, 1; or T $0, 1; {op} T %a, $1" for op in ["udiv", "sdiv", "urem", "srem"]),
    *(f"T; {op} T %a, {n}" for op in ["udiv", "sdiv", "srem"] for n in (7, -12)),
    *(f"i1; icmp {p} T %a, %b"
      for p in ["eq", "ne", "ult", "ule", "ugt", "uge", "slt", "sle", "sgt", "sge"]),
    *(
        f"T; call T @llvm.{op}(T %a, T %b)"
        for op in ["smin", "smax", "umin", "umax", "sadd.sat", "ssub.sat", "uadd.sat", "usub.sat"]
    ),
    *(f"T; call T @llvm.{op}(T %a, T %b, T %c)" for op in ["fshl", "fshr"]),
    *(f"T; call T @llvm.{op}(T %a, i1 false)" for op in ["abs", "ctlz", "cttz"]),
    *(f"T; call T @llvm.{op}(T %a)" for op in ["ctpop", "bitreverse"]),
    "T; mul T %a, %c; add T $0, %b",
    "T; sub T 0, %a",
    "T; call T @llvm.smin(T %a, T %b); call T @llvm.smax(T $0, T 0)",
    *(f"i64; sext T %a to i128; sext T %b to i128; {op} i128 $0, $1; lshr i128 $2, 32; "
      "trunc i128 $3 to i64" for op in ["add", "sub"]),
    "T; xor T %a, -1",
    "T; lshr T %a, 3; and T $0, 15",
    "T; shl T %a, 2; ashr T $0, 5",
    "T; icmp slt T %a, 0; icmp ugt T %b, %c; xor i1 $0, $1; select i1 $2, T %a, T %c",
    *(f"i64; {x} T %a to i128; {x} T %c to i128; mul i128 $0, $1; lshr i128 $2, N; "
      "trunc i128 $3 to i64" for x in ["sext", "zext"]),
    *(f"i64; {x} T %b to i128; {x} T %c to i128; mul i128 $0, $1; trunc i128 $2 to i64"
      for x in ["sext", "zext"]),
    *(f"{to}; {op} T %a to {to}" for op in ["sitofp", "uitofp"] for to in ["float", "double"]),
]  # fmt: skip
PREDICATES = [
    "oeq",
    "one",
    "olt",
    "ole",
    "ogt",
    "oge",
    "ord",
    "uno",
    "ueq",
    "une",
    "ult",
    "ule",
    "ugt",
    "uge",
]
FLOAT_CASES = [
    *(f"T; {op} T %a, %b" for op in ["fadd", "fsub", "fmul", "fdiv"]),
    *(f"i1; fcmp {p} T %a, %b" for p in PREDICATES),
    *(
        f"T; call T @llvm.{op}(T %a)"
        for op in ["fabs", "sqrt", "floor", "ceil", "trunc", "rint", "round", "roundeven"]
    ),
    *(f"T; call T @llvm.{op}(T %a, T %b)" for op in ["copysign", "minimum", "maximum"]),
    *(f"T; call T @llvm.{op}(T %a, T 1.5)" for op in ["minimumnum", "maximumnum"]),
    *(f"{to}; call {to} @llvm.{op}.sat(T %a)" for op in ["fptosi", "fptoui"]
      for to in ["i8", "i32", "i64"]),
    "T; call T @llvm.fma(T %a, T %b, T %c)",
    "T; fneg T %a",
    "T; fdiv T 1.0, %a",
    "i1; call i1 @llvm.is.fpclass(T %a, i32 516)",
]  # fmt: skip
BYTE_CASES = [
    "T; call T @llvm.bswap(T %a)",
    *(
        f"T; bitcast T %a to {v}; bitcast T %b to {v}; {op} {v} $0, $1; bitcast {v} $2 to T"
        for v in ["<4 x i8>", "<2 x i16>"]
        for op in ["add", "mul"]
    ),
    "i64; bitcast T %a to <4 x i8>; and T %b, 3; extractelement <4 x i8> $0, T $1; "
    "sext i8 $2 to i64",
    "T; bitcast T %a to <4 x i8>; and T %b, 3; insertelement <4 x i8> $0, i8 77, T $1; "
    "bitcast <4 x i8> $2 to T",
]
HOST_CASES = {
    **dict.fromkeys(["i8", "i16", "i64"], INTEGER_CASES),
    "i32": INTEGER_CASES + BYTE_CASES,
    "float": [*FLOAT_CASES, "double; fpext T %a to double"],
    "double": [*FLOAT_CASES, "float; fptrunc T %a to float"],
}

# Lanes part ways in a loop, through a jump table, a local array and a constant table.
DIVERGENT = """
@table = internal addrspace(SPACE) constant [4 x i32] [i32 3, i32 -141, i32 59265, i32 0]
define internal i32 @diverge(i32 %a, i32 %b) alwaysinline {
start:
  %array = alloca [8 x i32], align 16
  store <8 x i32> <i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7, i32 8>, ptr %array, align 16
  %trips = and i32 %b, 31
  br label %loop
loop:
  %i = phi i32 [0, %start], [%next, %join]
  %x = phi i32 [%a, %start], [%y, %join]
  %key = urem i32 %x, 7
  %slot = getelementptr i32, ptr %array, i32 %key
  switch i32 %key, label %c0 [i32 1, label %c1 i32 2, label %c2 i32 3, label %c3
                              i32 4, label %c4 i32 5, label %done]
c0:
  store i32 %i, ptr %slot
  %v0 = mul i32 %x, 13
  br label %join
c1:
  %low = and i32 %i, 3
  %entry = getelementptr i32, ptr addrspace(SPACE) @table, i32 %low
  %v1 = load i32, ptr addrspace(SPACE) %entry
  br label %join
c2:
  %v2 = load i32, ptr %array
  br label %join
c3:
  %v3 = load i32, ptr %slot
  br label %join
c4:
  %v4 = lshr i32 %x, 3
  br label %join
join:
  %v = phi i32 [%v0, %c0], [%v1, %c1], [%v2, %c2], [%v3, %c3], [%v4, %c4]
  %y = add i32 %v, %x
  %next = add i32 %i, 1
  %again = icmp ult i32 %i, %trips
  br i1 %again, label %loop, label %done
done:
  %result = phi i32 [%i, %loop], [%y, %join]
  ret i32 %result
}
"""

ON_GPU = """
define ptx_kernel void @test(ptr %in, ptr %out) {
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %first = mul i32 %block, 128
  %index = add i32 %first, %thread
"""
ON_HOST = "define void @test(ptr %in, ptr %out, i32 %index) {"


def get_width(kind):
    return WIDTHS.get(kind) or int(kind[1:])


def emit_case(number, case, kind):
    """Stores the case's result, widened to 64 bits, with all ones for any NaN."""
    for name, value in {"T": kind, "N": get_width(kind), "LAST": get_width(kind) - 1}.items():
        case = re.sub(rf"\b{name}\b", str(value), case)
    result, *lines = case.split("; ")
    integer, last = f"i{get_width(result)}", len(lines) - 1
    if result in FLOATS:
        lines += [
            f"fcmp uno {result} ${last}, ${last}",
            f"bitcast {result} ${last} to {integer}",
            f"select i1 ${last + 1}, {integer} -1, {integer} ${last + 2}",
        ]
    if integer != "i64":
        lines.append(f"zext {integer} ${len(lines) - 1} to i64")
    lines.append(f"getelementptr i64, ptr %mine, i32 {number * THREADS}")
    text = "".join(f"  ${i} = {line}\n" for i, line in enumerate(lines))
    text += f"  store i64 ${len(lines) - 2}, ptr ${len(lines) - 1}\n"
    return text.replace("$", f"%v{number}.")


def compile_cases(header, kind, cases, *flags):
    text = DIVERGENT.replace("SPACE", "4" if header == ON_GPU else "0") + header
    text += f"\n  %inputs = getelementptr [3 x {kind}], ptr %in, i32 %index\n"
    text += "  %mine = getelementptr i64, ptr %out, i32 %index\n"
    for i, name in enumerate("abc"):
        text += f"  %{name}.at = getelementptr {kind}, ptr %inputs, i32 {i}\n"
        text += f"  %{name} = load {kind}, ptr %{name}.at\n"
    text += "".join(emit_case(i, case, kind) for i, case in enumerate(cases)) + "  ret void\n}\n"
    output = text.encode()
    for command in [["opt", "-passes=always-inline,globaldce"], ["llc", "-O3", *flags]]:
        output = subprocess.check_output(command, input=output)
    return output


def make_inputs(kind):
    """Every triple of edge cases, then random bits, then values of similar size."""
    random, bits = np.random.default_rng(0), get_width(kind)
    values = np.frombuffer(random.bytes(THREADS * 3 * bits // 8), f"i{bits // 8}").copy()
    if kind in FLOATS:
        values = values.view(FLOATS[kind])
        edges = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, 65504, np.inf, -np.inf, np.nan]
        values[-4500:] = random.normal(0, 30, 4500)
    else:
        edges = [0, 1, -1, 2, 7, bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
        values[-4500:] = random.integers(-128, 128, 4500)
    triples = np.array(list(itertools.product(edges, repeat=3)), values.dtype)
    values[: triples.size] = triples.ravel()
    return values.reshape(THREADS, 3)


def run_on_emulator(kind, cases, arch):
    flags = ["-mtriple=nvptx64-nvidia-cuda", f"-mcpu={arch}", "-mattr=+ptx87"]
    ptx = compile_cases(ON_GPU, kind, cases, *flags).decode()
    arguments = [make_inputs(kind), np.zeros((len(cases), THREADS), np.uint64)]
    return run_kernel(ptx, "test", [THREADS // 128], [128], arguments, options=["--arch", arch])[1]


def run_on_host(kind, cases, folder):
    code, library = folder / "test.o", folder / "test.so"
    code.write_bytes(compile_cases(ON_HOST, kind, cases, "-filetype=obj", "-relocation-model=pic"))
    subprocess.check_call(["cc", "-shared", code, "-lm", "-o", library])
    inputs, outputs = make_inputs(kind), np.zeros((len(cases), THREADS), np.uint64)
    function = ctypes.CDLL(library).test
    for index in range(THREADS):
        function(inputs.ctypes, outputs.ctypes, index)
    return outputs


def compare(cases, actual, expected):
    for case, got, wanted in zip(cases, actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, case)


@pytest.mark.parametrize("kind", HOST_CASES)
def test_matches_host(kind, tmp_path):
    cases = HOST_CASES[kind]
    if kind == "i32":
        cases = [*cases, "T; call T @diverge(T %a, T %b)"]
    expected = run_on_host(kind, cases, tmp_path)
    for arch in ["sm_80", "sm_90a"]:
        compare(cases, run_on_emulator(kind, cases, arch), expected)


def to_bits(values):
    if values.dtype == bool:
        return values
    bits = values.view(f"u{values.itemsize}")
    return np.where(np.isnan(values), np.iinfo(bits.dtype).max, bits)


def pairwise(op):
    """Applies `op` to <a, c> and <b, a>, and takes the high half."""
    return (
        "T; insertelement <2 x T> poison, T %a, i32 0; insertelement <2 x T> $0, T %c, i32 1; "
        "insertelement <2 x T> poison, T %b, i32 0; insertelement <2 x T> $2, T %a, i32 1; "
        f"{op} <2 x T> $1, $3; bitcast <2 x T> $4 to i32; call i32 @llvm.bswap(i32 $5); "
        "trunc i32 $6 to i16; call i16 @llvm.bswap(i16 $7); bitcast i16 $8 to T"
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("kind", ["half", "bfloat"])
@np.errstate(all="ignore")
def test_narrow_floats_match_numpy(kind, arch):
    """Not every host's C library has the routines that LLVM calls for these types."""
    a, b, c = make_inputs(kind).T
    wide = a.astype(np.float32) * b.astype(np.float32)
    expected = {
        "T; fadd T %a, %b": a + b,
        "T; fsub T %a, %b": a - b,
        "T; fmul T %a, %b": a * b,
        "T; fdiv T %a, %b": a / b,
        "T; fneg T %a": -a,
        "T; call T @llvm.fabs(T %a)": abs(a),
        "T; call T @llvm.floor(T %a)": np.floor(a),
        "T; call T @llvm.maximum(T %a, T 1.5)": np.maximum(a, a.dtype.type(1.5)),
        "i1; fcmp olt T %a, %b": a < b,
        "i1; fcmp une T %a, %b": a != b,
        "float; fpext T %a to float": a.astype(np.float32),
        "T; bitcast T %a to i16; sitofp i16 $0 to T": a.view(np.int16).astype(a.dtype),
        "T; fpext T %a to float; fpext T %b to float; fmul float $0, $1; "
        "call float @llvm.fabs(float $2); fptrunc float $3 to T": abs(wide).astype(a.dtype),
        pairwise("fsub"): c - a,
        pairwise("fmul"): c * a,
    }
    compare(expected, run_on_emulator(kind, expected, arch), map(to_bits, expected.values()))
