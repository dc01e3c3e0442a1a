"""Finding the GPU, timing and tuning, always on the emulator."""

import json
import re

import pytest
from conftest import BIN
from test_tools import ROUTED_LAYER, write

# Its experts are wide enough for Hopper's plans.
LAYER = re.sub(r"(64|24)xf32", r"\1xbf16", ROUTED_LAYER).replace("x24x", "x128x")
LAYER = LAYER.replace("64x5xf32", "64x5xbf16")
EXCLUDED = "cooperative 128x128"
RANDOM = ["--random", "--tokens", 3]
TUNE = [*RANDOM, "--target", "cuda", "--repeat", 1, "--tune"]


@pytest.fixture
def layer(tmp_path):
    return write(tmp_path / "layer.mlir", LAYER)


@pytest.fixture
def on(tool, tmp_path):
    """Runs a tool on an emulated GPU, which leaves its trace in the file `trace`."""

    def run(arch, name, *args, status=0, through=()):
        options = ["--arch", arch, "--multiprocessors", 4, "--trace", tmp_path / "trace"]
        return tool("moe-emulate", *options, *through, BIN / name, *args, status=status)

    return run


@pytest.fixture
def compile_for(tool, layer):
    def run(target, *options):
        module = layer.with_name(f"{target}.so")
        tool("moe-compile", layer, "--target", target, "-o", module, *options)
        return module

    return run


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a"])
def test_cuda_is_the_gpu_present(on, layer, compile_for, tmp_path, arch):
    on(arch, "moe-compile", layer, "--target", "cuda", "-o", tmp_path / "found.so")
    assert (tmp_path / "found.so").read_bytes() == compile_for(f"cuda:{arch}").read_bytes()
    options = ["--target", "cuda", "--benchmark", "--repeat", 1, "--json"]
    report = json.loads(on(arch, "moe-run", layer, *RANDOM, *options).stdout)
    assert report["target"] == f"cuda:{arch}"


def test_cuda_is_portable_with_no_gpu(compile_for, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert compile_for("cuda").read_bytes() == compile_for("cuda:sm_80").read_bytes()


def test_cuda_accepts_any_module_that_the_gpu_runs(on, compile_for):
    portable, hopper = compile_for("cuda:sm_80"), compile_for("cuda:sm_90a")
    for module in (portable, hopper):
        on("sm_90a", "moe-run", module, *RANDOM, "--target", "cuda", "--check")
    errors = on("sm_89", "moe-run", hopper, *RANDOM, "--target", "cuda", status=1).stderr
    assert "runs only on sm_90, but emulated sm_89 is sm_89; compile the layer again" in errors
    errors = on("sm_90a", "moe-run", hopper, *RANDOM, "--target", "cuda:sm_90", status=1).stderr
    assert "compiled for cuda:sm_90a, but --target is cuda:sm_90" in errors


def test_an_old_driver_runs_only_portable_modules(on, compile_for, tmp_path):
    driver = (BIN.parent / "lib/moe-emulate/libcuda.so.1").read_bytes()
    for symbol in (b"cuLaunchKernelEx", b"cuTensorMapEncodeTiled", b"cuGraphInstantiateWithFlags"):
        driver = driver.replace(symbol, symbol.upper())
    write(tmp_path / "libcuda.so.1", driver)

    def run(module, *options, status):
        old = ["env", f"LD_LIBRARY_PATH={tmp_path}"]
        return on("sm_90a", "moe-run", module, *RANDOM, *options, status=status, through=old).stderr

    portable = compile_for("cuda:sm_80")
    run(portable, "--check", status=0)
    assert "too old: it has no cuGraphInstantiate" in run(portable, "--graph", status=1)
    errors = run(compile_for("cuda:sm_90a"), status=1)
    assert re.search("too old: it has no cuTensorMapEncodeTiled.*--target cuda:sm_80", errors)


@pytest.mark.parametrize("graph", [[], ["--graph"]])
def test_benchmark_flushes_before_each_run_and_names_its_kernels(on, layer, tmp_path, graph):
    options = [*RANDOM, "--target", "cuda", "--benchmark", "--repeat", 3, *graph]
    report = json.loads(on("sm_80", "moe-run", layer, *options, "--json").stdout)
    assert report["graph"] == bool(graph)
    assert all(kernel["median_ms"] > 0 for kernel in report["kernels"])
    names = [kernel["name"] for kernel in report["kernels"]]

    # Nothing may wait between a flush and its call.
    steps = re.findall(r"^(?:launch (\S+)|sync|copy)", (tmp_path / "trace").read_text(), re.M)
    runs = [
        run.split() for run in " ".join(step or "|" for step in steps).split("|") if run.strip()
    ]
    assert len(runs) >= 7
    for run in runs:
        flushes = run[: -len(names)]
        assert run[-len(names) :] == names and len(flushes) == 4 and len(set(flushes)) == 1

    table = on("sm_80", "moe-run", layer, *options, "--check").stdout
    assert re.findall(r"^ +[\d.]+ ms  (\S+)$", table, re.M) == names


def test_tunes_and_compiles_with_the_result(on, tool, layer, compile_for, tmp_path):
    file = tmp_path / "tuning.json"
    options = ["--graph", "--check", "--json", "--exclude-plan", EXCLUDED]
    process = on("sm_90a", "moe-run", layer, *TUNE, file, *options)
    assert "no GPU time" in process.stderr and "selection 0: " in process.stderr
    report = json.loads(process.stdout)
    assert report["emulated"] and report["error"] is None
    assert report["tuned_ms"] > 0 and report["default_ms"] > 0
    assert [stage["rows"] for stage in report["stages"]] == [3, 6]
    _, experts = report["stages"]
    passed = [plan for plan in experts["plans"] if plan["status"] == "passed"]
    others = [plan for plan in experts["plans"] if plan not in passed]
    assert len(passed) > 2 and others == [{"plan": EXCLUDED, "status": "excluded"}]
    assert experts["best"] == min(passed, key=lambda plan: plan["median_ms"])["plan"]
    assert json.loads(file.read_text())["choices"] == [
        {"stage": s["stage"], "rows": s["rows"], "plan": s["best"], "device": "emulated sm_90a"}
        for s in report["stages"]
    ]

    process = tool("moe-compile", layer, "--target=cuda:sm_90a", "--tuning", file, "--emit=plan")
    assert "choices from an emulator" in process.stderr
    for stage in report["stages"]:
        assert stage["stage"] in process.stdout and stage["best"] in process.stdout
    on("sm_90a", "moe-run", layer, *RANDOM, "--target", "cuda", "--tuning", file, "--check")


def test_tuning_a_module_loads_weights_once_and_keeps_other_choices(
    on, layer, compile_for, tmp_path
):
    layer.write_text(ROUTED_LAYER)  # It has few plans.
    file, other = tmp_path / "tuning.json", {"stage": "another layer's", "plan": "any"}
    file.write_text(json.dumps({"version": 1, "choices": [other]}))
    module = compile_for("cuda:sm_80")
    assert "best: " in on("sm_90a", "moe-run", module, *TUNE, file).stdout
    assert (tmp_path / "trace").read_text().count(f"copy HtoD {5 * 24 * 64 * 4}\n") == 1

    _, router, experts = json.loads(file.read_text())["choices"]
    elsewhere = experts | {"rows": 4096}
    file.write_text(json.dumps({"version": 1, "choices": [router, other, elsewhere]}))
    on("sm_90a", "moe-run", module, *TUNE, file)
    choices = json.loads(file.read_text())["choices"]
    assert choices[:2] == [other, elsewhere]
    assert [choice["rows"] for choice in choices[2:]] == [3, 6]


@pytest.mark.parametrize(
    ("arch", "options", "message"),
    [
        ("sm_80", [], "has no plans to choose from on cuda:sm_80"),
        ("sm_90a", ["--tokens", 0], "needs at least one token"),
        ("sm_90a", ["--exclude-plan", "general"], "cannot be excluded"),
        ("sm_90a", ["--tune", "absent/file"], "cannot write 'absent/file'"),
        ("sm_90a", ["--tune", __file__], "is not valid JSON"),
    ],
)
def test_refuses_to_tune(on, layer, tmp_path, arch, options, message):
    file = tmp_path / "tuning.json"
    assert message in on(arch, "moe-run", layer, *TUNE, file, *options, status=1).stderr
    assert not file.exists()


def choose(**choice):
    return json.dumps({"version": 1, "choices": [{"stage": "s", "plan": "p"} | choice]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not valid JSON"),
        ("{}", "has no integer 'version'"),
        ('{"version": 2}', "has version 2, but this compiler reads version 1"),
        ('{"version": 1}', "has no list of 'choices'"),
        ('{"version": 1, "choices": [7]}', "choice 1 is not a JSON object"),
        ('{"version": 1, "choices": [{"stage": "s"}]}', "choice 1 has no 'plan'"),
        (choose(plan=3), "has 3 for 'plan', which must be a name"),
        (choose(row=8), "has the key 'row', which is none of stage, rows, plan, device"),
        (choose(rows=0), "has 0 for 'rows', which must be a positive integer"),
        (choose(rows="8"), "has \"8\" for 'rows'"),
    ],
)
def test_names_what_is_wrong_in_a_tuning_file(tool, layer, tmp_path, text, message):
    file = write(tmp_path / "tuning.json", text)
    errors = tool("moe-compile", layer, "--tuning", file, "--emit=llvm", status=1).stderr
    assert str(file) in errors and message in errors


def test_reads_a_windows_tuning_file(tool, layer, tmp_path):
    text = "\ufeff" + choose(rows=None, device="emulated sm_90a").replace(", ", ",\r\n")
    options = ["--target=cuda:sm_90a", "--emit=plan", "--tuning", write(tmp_path / "t.json", text)]
    assert "choices from an emulator" in tool("moe-compile", layer, *options).stderr


def test_refuses_an_unknown_plan(tool, layer, tmp_path):
    options = [layer, "--target=cuda:sm_90a", "--emit=plan"]
    stage = tool("moe-compile", *options).stdout.splitlines()[1].strip()
    file = write(tmp_path / "tuning.json", choose(stage=stage, plan="no such plan"))
    assert "no such plan" in tool("moe-compile", *options, "--tuning", file, status=1).stderr
