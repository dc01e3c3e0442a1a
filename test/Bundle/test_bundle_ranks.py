"""The bundle's section `ranks`, on the emulator."""

from bundles import assemble, run
from conftest import BIN

# The runtime's own tests try all of them; one shows that the bundle starts them properly.
FEWER_TESTS = f"""case $1 in *Nccl.*) set -- --gtest_filter=*ReplaysAGraph*;; esac
exec "{BIN.parent}/test/Runtime/NcclRuntimeTest" "$@" """


def statuses_by_setup(report):
    found = {}
    for name, check in report["sections"]["ranks"].items():
        found.setdefault(name.partition(":")[0], []).append(check["status"])
    return found


def test_two_ranks_share_the_only_gpu(tmp_path):
    bundle = assemble(tmp_path, {"moe-nccl-tests": FEWER_TESTS})
    _, report, markdown = run(bundle, "ranks", "--jobs=1", "--timeout=300", status=0)
    assert statuses_by_setup(report) == {
        "one rank": ["passed"],
        "two GPUs": ["skipped"] * 5,
        "two ranks on one GPU": ["passed"] * 5,
    }, markdown


def test_a_refusal_by_nccl_is_told_from_a_failure(tmp_path):
    script = """if [ "$NCCL_HOSTID" ]; then echo Duplicate GPU detected; exit 1; fi
        if [ "$LOCAL_RANK" = 1 ]; then echo wrong rows; exit 1; fi
        echo '[       OK ]'"""
    bundle = assemble(tmp_path, dict.fromkeys(["moe-nccl-tests", "moe-run"], script))
    _, report, markdown = run(bundle, "ranks", status=1, gpus=2)
    assert statuses_by_setup(report) == {
        "one rank": ["passed"],
        "two GPUs": ["failed"] * 4 + ["passed"],
        "two ranks on one GPU": ["skipped"] * 5,
    }
    assert "wrong rows" in markdown and "NCCL refused two ranks on one GPU" in markdown
