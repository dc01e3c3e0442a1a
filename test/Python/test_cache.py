"""The caches of compiled code, on disk and in memory."""

import gc
import os
import stat
import weakref

import moe_mlir
import pytest
from moe_mlir import _compile, _disk_cache, _libraries
from small_layer import find_addend, finish, make_adder, run_script, start_script

SCRIPT = """
    import moe_mlir
    from small_layer import *
    assert find_addend(moe_mlir.compile(make_adder(7))) == 7
    print(any("libmoe-compiler" in name for name in read_libraries()))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """`compiles(n, ...)` gets an adder as a new process would, and says if that took compiling."""
    parsed = []
    monkeypatch.setattr(_compile, "parse", lambda text: parsed.append(1) or moe_mlir.parse(text))

    def get(number=1, **options):
        parsed.clear()
        moe_mlir.clear_memory_cache()
        assert find_addend(moe_mlir.compile(make_adder(number), **options)) == number
        return bool(parsed)

    return get


def test_eight_processes_share_an_empty_cache_and_the_next_loads_no_compiler(folder):
    assert "True\n" in list(map(finish, [start_script(SCRIPT) for _ in range(8)]))
    [entry] = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    assert run_script(SCRIPT) == "False\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:-1]),
        lambda entry: entry.write_bytes(entry.read_bytes().replace(b"\0\0\x80\x3f", b"\0\0\0\x3f")),
        lambda entry: entry.chmod(0o666),
    ],
    ids=["empty", "truncated", "changed", "writable by others"],
)
def test_a_bad_entry_is_replaced(folder, compiles, damage):
    assert compiles()
    damage(*folder.iterdir())
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_used(folder, compiles):
    compiles(1)
    [first] = folder.iterdir()
    compiles(2)
    [second] = set(folder.iterdir()) - {first}
    second.replace(first)
    assert compiles(1)


def test_the_key_covers_the_options_the_compiler_and_the_machine(folder, compiles, monkeypatch):
    assert [compiles(), compiles(), compiles(2), compiles(passes="cse")] == [
        True,
        False,
        True,
        True,
    ]
    assert b"GNU" in _libraries.identify_compiler()
    monkeypatch.setattr(_libraries, "identify_compiler", lambda: b"another build")
    assert compiles()
    monkeypatch.setattr(_compile, "_read_cpu_features", lambda: "another CPU")
    assert compiles()


def test_an_entry_that_this_cpu_cannot_run_is_replaced(folder, compiles):
    compiles()
    [entry] = folder.iterdir()
    foreign = "cpu:avx2" if os.uname().machine == "aarch64" else "cpu:neon"
    _disk_cache.write(entry.stem, moe_mlir.parse(make_adder(2))._compile(foreign, 0, None))
    assert [compiles(), compiles()] == [True, False]


def test_a_read_only_folder_serves_what_it_has(folder, compiles, monkeypatch):
    """Permissions would not stop root, so this is what such a file system answers."""
    compiles(1)

    def refuse(*arguments):
        raise OSError(30, os.strerror(30))

    open_file = os.open
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(
        os, "open", lambda path, flags, *mode: (refuse if mode else open_file)(path, flags)
    )
    assert not compiles(1)
    with pytest.warns(UserWarning, match="not kept in .*Read-only"):
        assert compiles(2)


def test_a_folder_that_cannot_be_made_is_done_without(folder, compiles):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="not kept in"):
        assert compiles()


def test_the_size_is_bounded_and_other_files_stay(folder, compiles, monkeypatch):
    compiles(1)
    [first] = folder.iterdir()
    compiles(2)
    for age, entry in enumerate(sorted(folder.iterdir(), key=lambda entry: entry != first)):
        os.utime(entry, (age, age))
    (folder / "notes.txt").write_text("mine")
    monkeypatch.setenv("MOE_CACHE_MEGABYTES", f"{2.5 * first.stat().st_size / 2**20:f}")
    assert [compiles(1), compiles(3)] == [False, True]
    assert len(list(folder.iterdir())) == 3
    assert [compiles(1), compiles(3), compiles(2)] == [False, False, True]
    assert (folder / "notes.txt").exists()


def test_a_size_of_0_turns_the_cache_off(folder, compiles, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_MEGABYTES", "0")
    assert compiles()
    assert not folder.exists()
    monkeypatch.setenv("MOE_CACHE_MEGABYTES", "1G")
    with pytest.raises(moe_mlir.ArgumentError, match="MOE_CACHE_MEGABYTES is '1G'"):
        compiles()


def test_memory_keeps_only_modules_that_are_recent_or_in_use():
    used, dropped = moe_mlir.compile(make_adder(50)), weakref.ref(moe_mlir.compile(make_adder(51)))
    assert moe_mlir.compile(make_adder(51)) is dropped()
    for number in range(52, 52 + _compile._latest.maxlen):
        moe_mlir.compile(make_adder(number))
    gc.collect()
    assert dropped() is None
    assert moe_mlir.compile(make_adder(50)) is used
