"""The gate's options for training: capacity, drops, masks, noise, Sinkhorn and losses."""

import gates
import ml_dtypes
import numpy as np
import oracle
from conftest import Runner
from gates import Writer
from harness import assert_same_bits, cases, compile_ir
from ir_builder import DTYPES, Tensor
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

LOSSES = ("first_choice_loss", "all_choices_loss", "z_loss")
EVERYTHING = ("chosen_ids", "counts", *LOSSES)
SEED = np.int64([-0x1234_5678_9ABC_DEF1, 2**32 - 20])


def random_inputs(tokens, experts, k, options, dtype="f32"):
    """Logits that favour some experts, and each operand that is `...` in `options`."""
    rng = np.random.default_rng(tokens)
    shape = (tokens, experts)
    operands = {
        "mask": np.int8(rng.choice([0, 1, 1, -3], tokens)),
        "seed": SEED,
        "sample_noise": np.float32(rng.gumbel(size=shape)),
        "drop_keys": np.float32(rng.integers(-2, 3, shape)),
        "given_ids": rng.integers(-1, experts, (tokens, k)),
    }
    inputs = {name: operands[name] for name, value in options.items() if value is ...}
    logits = rng.standard_normal(shape) + np.linspace(-1, 1, experts)
    logits[inputs.get("mask", np.ones(tokens)) == 0] = nan
    return inputs | {"logits": logits.astype(DTYPES[dtype])}


def write_gate(inputs, k, options, returns=EVERYTHING):
    f = Writer()
    operands = {name: f.take(name, array, name != "seed") for name, array in inputs.items()}
    return f.finish(**f.gate_with(operands.pop("logits"), k, options | operands, returns))


def assert_gradient(actual, inputs, k, options):
    """Compares slopes in a few directions. Steps this small change no choice and no drop."""

    def loss(logits):
        results = gates.evaluate(logits, k, options | inputs)
        return sum((results[n[5:]] * inputs[n]).sum() for n in inputs if n.startswith("grad."))

    assert not actual[np.isnan(inputs["logits"])].any()
    tolerance = max(1e-5, 4 * float(ml_dtypes.finfo(actual.dtype).eps))
    for direction in np.random.default_rng(0).standard_normal((3, *actual.shape)):
        terms = np.float64(actual) * direction
        expected = gates.slope(loss, inputs["logits"], direction)
        assert abs(terms.sum() - expected) <= tolerance * np.linalg.norm(terms)


@cases(
    "experts, k, dtype, returns, options",
    {
        "position": (7, 3, "bf16", EVERYTHING, dict(
            mask=..., sample="all_choices", seed=..., capacity_factor=0.55, min_capacity=2,
            eval_capacity_factor=9.0, drop="position", renormalize="sum",
        )),
        "probability": (40, 4, "f32", ["z_loss", "chosen_ids"], dict(
            groups=4, keep=2, sample="later_choices", sample_noise=..., capacity_factor=1.1,
            drop="probability", renormalize="sum", after_drop=True,
        )),
        "random": (5, 2, "f32", ["first_choice_loss"], dict(
            mask=..., score="sigmoid", sinkhorn=True, sample="later_choices", seed=...,
            capacity_factor=0.6, drop="random", renormalize="clamped_sum", epsilon=0.8,
            after_drop=True, scale=2.5,
        )),
        "evaluation": (6, 2, "f32", [], dict(
            evaluation=True, sinkhorn=True, sample="all_choices", seed=..., capacity_factor=0.25,
            eval_capacity_factor=0.8, drop="random", renormalize="p_norm", p=2.0, after_drop=True,
        )),
        "replay": (6, 3, "f32", EVERYTHING, dict(
            mask=..., given_ids=..., sinkhorn=True, capacity=4, drop="random", drop_keys=...,
        )),
    },
)  # fmt: skip
def test_options_match_the_oracle(moe_run, experts, k, dtype, returns, options):
    batches = [random_inputs(tokens, experts, k, options, dtype) for tokens in (0, 5, 301)]
    module = compile_ir(
        moe_run, write_gate(batches[0], k, options, returns), "step.so", "--grad=logits"
    )
    for inputs in batches:
        tokens, rng = len(inputs["logits"]), np.random.default_rng(0)
        inputs["grad.weights"] = rng.standard_normal((tokens, k), np.float32)
        inputs |= {f"grad.{name}": np.float32(tokens) for name in returns if name in LOSSES}
        check = ["--check"] if inputs is batches[-1] and moe_run.target == "cpu" else []
        results = moe_run(module, inputs, *check)
        assert_gradient(results.pop("grad.logits"), inputs, k, options)
        expected = gates.evaluate(inputs["logits"], k, options | inputs)
        for name, actual in results.items():
            oracle.assert_close(actual, expected[name])
    assert 0 < (expected["ids"] >= 0).sum() < expected["counts"].sum()


def test_capacity_is_rounded_as_in_f32(moe_run):
    """50 / 4 · 1.2 is 15 and 55 / 4 · 1.2 is 16.5, but f32's 1.2 is a little more."""
    ir = write_gate({"logits": np.zeros((0, 4), np.float32)}, 1, {"capacity_factor": 1.2}, [])
    module = compile_ir(moe_run, ir)
    for tokens, kept in [(50, 16), (55, 17)]:
        ids = moe_run(module, {"logits": np.zeros((tokens, 4), np.float32)})["ids"]
        assert ids.ravel().tolist() == [0] * kept + [-1] * (tokens - kept)


def test_fault_shows_in_the_losses_and_survives_a_drop_by_score(moe_run):
    logits = np.float32([[9, 0, 0], [0, nan, 0], [-inf] * 3, [-inf, 2, -inf]])
    options = {"capacity": 1, "drop": "probability"}
    module = compile_ir(moe_run, write_gate({"logits": logits}, 1, options, LOSSES[1:]))
    faulty = moe_run(module, {"logits": logits})
    assert faulty["ids"].ravel().tolist() == [-1, 0, -1, 1]
    assert np.isnan([faulty["weights"][1, 0], faulty["all_choices_loss"], faulty["z_loss"]]).all()
    sound = moe_run(module, {"logits": logits[2:]})
    assert_allclose([sound["all_choices_loss"], sound["z_loss"]], [3 / 4, 2], rtol=1e-6)


def test_oracles_generator_gives_the_published_answers():
    assert gates.philox([0] * 2, [0] * 4) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    key, counter = [0xA4093822, 0x299F31D0], [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    assert gates.philox(key, counter) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_noise_has_the_same_bits_everywhere(tmp_path):
    f, inputs = Writer(), {"x": np.full((70, 37), nan, np.float32), "seed": SEED}
    x, seed = f.take("x", inputs["x"]), f.take("seed", SEED, dynamic=False)
    ir = f.finish(
        uniform=f.random(seed, x),
        jitter=f.random(seed, x, "from 0.9 to 1.1 stream 7"),
        gumbel=f.random(seed, x, f"stream {gates.SAMPLE_STREAM}", "gumbel"),
    )
    cpu = Runner("cpu", tmp_path)
    results = cpu(ir, inputs)
    assert_array_equal(results["uniform"], gates.uniform(SEED, (70, 37)))
    assert_allclose(results["jitter"], 0.9 + 0.2 * gates.uniform(SEED, (70, 37), 7), atol=2e-7)
    assert_allclose(results["gumbel"], gates.gumbel(SEED, (70, 37), 1), rtol=3e-7, atol=3e-7)

    later = {"x": inputs["x"][30:], "seed": SEED + [0, 30]}
    assert_same_bits(Runner("cuda", tmp_path)(ir, later), {n: results[n][30:] for n in results})
    report = cpu.command(ir, "--inputs", cpu.save("inputs", inputs), "--check")
    assert (report.stdout + report.stderr).count(": equal") == 3


def test_keep_best_on_ties_skew_and_faulty_counts(moe_run):
    f, rng = Writer(), np.random.default_rng(0)
    keys, counts = f.argument("keys", [None], "f32"), f.argument("counts", [5], "i32")
    most = f.argument("most", [], "i32")
    op = f"moe.keep_best {keys} groups {counts} capacity {most} : {keys.type}, {counts.type}"
    module = compile_ir(moe_run, f.finish(kept=Tensor(f.emit(op), (None,), "i32")))
    for sizes, capacity, pool in [
        ([0, 13, 1, 300, 41], 12, [0.0, -0.0, nan, -inf, inf, 1e-45, -1]),
        ([3, 0, 32768, 0, 0], 77, rng.standard_normal(20000)),
        ([2, 0, 0, 0, 1], 0, [inf]),
    ]:
        values = np.float32(rng.choice(pool, sum(sizes) + 5))
        expected = np.zeros(len(values))
        for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
            expected[start + oracle.best(np.fmax(values[start : start + size], -inf), capacity)] = 1
        inputs = {"keys": values, "counts": np.int32(sizes), "most": np.int32(capacity)}
        assert_array_equal(moe_run(module, inputs)["kept"], expected)
    faulty = moe_run.save("faulty", inputs | {"counts": np.int32([2, 0, 7, 0, 0])})
    assert "count of 7 is out" in moe_run.command(module, "--inputs", faulty, status=1).stderr


def test_sinkhorn_stops_by_its_rule_and_survives_any_logits(moe_run):
    f, experts, most = Writer(), 21, 12
    logits = f.argument("logits", (None, experts), "f32")
    op = f.emit(f"moe.sinkhorn {logits} max_passes {most} : {logits.type}", 2)
    shifts, passes = Tensor(f"{op}#0", (experts,), "f32"), Tensor(f"{op}#1", (), "i32")
    module = compile_ir(moe_run, f.finish(shifts=shifts, passes=passes))
    mild = random_inputs(70, experts, 1, {})["logits"]
    left_out = np.float32([[-inf] * experts, [nan, *mild[0, 1:]], [inf, *mild[0, 1:]]])
    for clean, given, stops in [
        (mild, np.vstack([left_out, mild]), True),
        (mild * 5, mild * 5 + 200, False),
    ]:
        results = moe_run(module, {"logits": given})
        expected, count = gates.sinkhorn(np.float64(clean), most)
        assert (results["passes"], count < most) == (count, stops)
        assert_allclose(results["shifts"], expected, atol=1e-4)
    assert np.isfinite(moe_run(module, {"logits": mild * 1e30})["shifts"]).all()
