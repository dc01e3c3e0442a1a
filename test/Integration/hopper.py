"""Compiles layers for sm_90a with plans of the test's choice."""

import json
import re
from dataclasses import replace

from harness import REAL_GPU, compile_ir

TARGET = "cuda:sm_90a"


def list_stages(moe_run, ir):
    """The descriptions of the matmul stages, in order."""
    text = compile_ir(moe_run, ir, "plan.txt", "--emit=plan").read_text()
    return re.findall(r"^  (\S.*)", text, re.M)


def write_tuning(moe_run, plans):
    """`plans` maps descriptions to plans, which then hold for any number of rows."""
    path = moe_run.folder / "tuning.json"
    choices = [{"stage": stage, "plan": plan} for stage, plan in plans.items()]
    path.write_text(json.dumps({"version": 1, "choices": choices}))
    return path


def list_plans(moe_run, ir):
    """Maps each stage's description to its plans, which the error for an unknown one lists."""
    plans = {}
    for stage in list_stages(moe_run, ir):
        options = [
            "--target",
            TARGET,
            "--emit=plan",
            "--tuning",
            write_tuning(moe_run, {stage: "?"}),
        ]
        errors = moe_run.tool("moe-compile", moe_run.folder / "source.mlir", *options, status=1)
        plans[stage] = re.search("whose plans are: (.*)", errors.stderr)[1].split(", ")
    return plans


def compile_with(moe_run, ir, plans, name="layer.so", *options):
    return compile_ir(moe_run, ir, name, "--tuning", write_tuning(moe_run, plans), *options)


def put_everywhere(plan, candidates):
    """Gives `plan` to each stage that can have it, whatever its waves, and others `general`."""
    kind = plan.partition("=")[0]
    fits = {s: any(p.partition("=")[0] == kind for p in plans) for s, plans in candidates.items()}
    assert any(fits.values()), f"no stage can have {plan}: {candidates}"
    return {stage: plan if fit else "general" for stage, fit in fits.items()}


def run_traced(moe_run, module, tensors, plans, *emulator_options):
    """Runs on three emulated multiprocessors, so that each block takes many tiles."""
    trace = moe_run.folder / "trace"
    options = ("--multiprocessors", 3, "--trace", trace, *emulator_options)
    results = replace(moe_run, emulator_options=options)(module, tensors)
    if not REAL_GPU:
        for plan in set(plans.values()) - {"general"}:
            assert re.sub(r"\W", "_", plan) + "_" in trace.read_text(), plan
    return results
