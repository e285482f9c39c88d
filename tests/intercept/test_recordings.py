"""A recording is built with none of the program's code, and then serves it."""

import json
import sys
import zipfile

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from jitattn.intercept import recording
from jitattn.intercept.identity import Pipeline, UncacheableError

BOTH = "show([result_of(seven), code_of(compile_kernel()), code_of(compile_kernel('--generate-line-info'))])"
PIPELINE = "builtin.module(cute-to-nvvm{opt-level=3 cubin-chip=sm_90a})"
# Version 1, as it was released.
HEADER = {
    "version": 1,
    "function": "library.Kernel",
    "dsl": "4.8.0",
    "cuda": "13.4",
    "host": "x86_64",
    "pipeline": PIPELINE,
    "ir": "1" * 64,
    "libraries": [],
    "lowered": "2" * 64,
    "wrapped": "3" * 64,
}


def save(path, members):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("v1/cute*/*/*")}


@pytest.mark.compiler
def test_shards_of_a_recording_serve_the_program(shown, cli, tmp_path):
    folder, ci = tmp_path / "recording", tmp_path / "ci"
    value = shown(BOTH)[0]
    assert shown(BOTH, JITATTN_RECORD_COMPILES=folder) == (value, 3, 0)  # hits are recorded too
    assert not any(b"\x7fELF" in data for path in folder.iterdir() for data in members_of(path).values())

    def command(*words):
        return cli(*words, "--recording", folder, "--cache-dir", ci, "--json")

    assert (command("check").code, command("check").json["missing"]) == (1, 6)
    assert [row["status"] for row in command("warmup", "--dry-run").json["artifacts"]] == ["missing"] * 6
    assert command("warmup", "--shard", "1/2", "--jobs", 2).json["built"] == 4
    assert command("check").json["missing"] == 2
    assert command("warmup", "--shard", "2/2", "--jobs", 1).json["built"] == 2
    assert (command("check").code, command("warmup").json["cached"]) == (0, 6)
    assert shown(BOTH, JITATTN_CACHE_DIR=ci, JITATTN_ON_MISS="error") == (value, 3, 0)
    assert files_of(ci) == files_of(tmp_path / "cache")


@pytest.mark.compiler
def test_what_cannot_be_built_as_recorded_fails_and_stores_nothing(shown, cli, tmp_path):
    folder = tmp_path / "recording"
    shown("compile_kernel(); show(0)", JITATTN_RECORD_COMPILES=folder)
    (original,) = folder.iterdir()
    members = members_of(original)
    header = json.loads(members["compile.json"])
    original.unlink()
    changes = {"dsl": "4.7.0", "host": "sparc", "ir": "0" * 64}
    for field, value in changes.items():
        save(folder / f"{field}.zip", {**members, "compile.json": json.dumps({**header, field: value})})
    result = cli("warmup", "--recording", folder, "--cache-dir", tmp_path / "ci", "--jobs", 1, "--json")
    assert (result.code, result.json["failed"], files_of(tmp_path / "ci")) == (1, 6, {})
    for phrase in ("==4.7.0'", "an sparc CPU", "ir.zip: its contents do not match", "without its lowering"):
        assert phrase in result.err


def test_version_1_is_checked_with_no_dsl(tmp_path):
    save(tmp_path / "recording/a.zip", {"compile.json": json.dumps(HEADER)})
    code = "import sys; sys.modules['cutlass'] = None; from jitattn.cli import main; main(sys.argv[1:])"
    arguments = ("check", "--recording", tmp_path / "recording", "--json")
    rows = support.run(sys.executable, "-c", code, *arguments).json["artifacts"]
    assert [(row["variant"], row["arch"], row["status"]) for row in rows] == [
        ("library.Kernel (lowering)", "sm90", "missing"),
        ("library.Kernel (host object)", "sm90", "missing"),
    ]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({**HEADER, "version": 2}, "its version is 2"),
        ({"version": 1}, "it lacks 'function'"),
        ({**HEADER, "ir": 5}, "wrong type"),
        ({**HEADER, "function": "../../elsewhere"}, "no function's name"),
        ({**HEADER, "libraries": ["0"]}, "is not a recorded compile"),
        ({**HEADER, "pipeline": PIPELINE.replace("}", " dump-ptx-path='x'}")}, "it dumps files"),
        ({**HEADER, "function": "x" * recording.MAX_HEADER_BYTES}, "over the limit"),
        ([], "not an object"),
    ],
)
def test_a_wrong_file_is_named(header, cause, cli, tmp_path):
    save(tmp_path / "recording/a.zip", {"compile.json": json.dumps(header)})
    result = cli("warmup", "--recording", tmp_path / "recording")
    assert result.code == 2 and "a.zip" in result.err and cause in result.err


def test_wrong_arguments(cli, tmp_path, write):
    torn = write("torn/a.zip", "PK")
    for arguments, cause in [
        ((), "pass --shapes FILE or --recording DIR"),
        (("--recording", tmp_path / "absent"), "cannot be read"),
        (("--recording", tmp_path), "is empty"),
        (("--recording", tmp_path / "torn"), f"{torn} is not a recorded compile"),
        (("--recording", tmp_path, "--arch", "sm90"), "--arch needs --shapes"),
    ]:
        for command in ("warmup", "check"):
            result = cli(command, *arguments)
            assert result.code == 2 and cause in result.err


WORDS = ["opt-level=3", "opt-level=2", "rdc", "rdc=true", "ptx-options='-O2'", "ptx-options='-optf f'"]


@given(st.lists(st.sampled_from([*WORDS, "iket", "'", "}", "{", "),cse(", "\\", " ", "="]), max_size=5))
def test_a_pipeline_is_refused_or_known_word_for_word(words):
    try:
        options = Pipeline.parse(f"builtin.module(cute-to-nvvm{{{' '.join(words)}}})").options
    except UncacheableError:
        return
    known = {"opt-level=3", "opt-level=2", "rdc=true", "ptx-options=-O2"}
    given_ = {word.replace("'", "") + "=true" * ("=" not in word) for word in words if word.strip()}
    assert {f"{name}={value}" for name, value in options.items()} == given_ <= known
