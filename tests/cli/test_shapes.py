"""Shapes files: as people write them, as people get them wrong, and what they cover."""

import codecs
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import TOY

from jitattn import KernelKey, ShapesError
from jitattn.core import arch
from jitattn.runtime import driver
from jitattn.shapes import document
from jitattn.shapes.needs import needed_by_calls

CLEAN = """\
arch: [sm90, sm120]
kernels:
  - op: toy
    batch: [1, 2]
    tokens: {min: 100, max: 32760}
    dtype: fp16
    causal: true
"""
ANCHORED = """\
x-long: &long {min: 100, max: 32760}
.base: &base {op: toy, dtype: bf16, tokens: *long}
version: 1
kernels:
  - <<: [*base, {causal: yes}]
    dtype: fp16
    arch: &cards [sm90, sm120]
arch: [*cards]
"""
AS_JSON = json.dumps(yaml.safe_load(CLEAN), indent="\t")
SPELLINGS = {
    "clean": CLEAN.encode(),
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    **{code: CLEAN.encode(code) for code in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "cp1252": f"# café\n{CLEAN}".encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "json": AS_JSON.encode(),
    "json utf-16": AS_JSON.replace("\n", "\r\n").encode("utf-16"),
    "minified json": "".join(AS_JSON.split()).encode(),
    "upper": CLEAN.upper().encode(),
    "numbers": CLEAN.replace("32760", "32_760").replace("100", '"100"').replace("2]", "2.0]").encode(),
    "capabilities": CLEAN.replace("sm90, sm120", "9.0, 120, H100, sm_90a").encode(),
    "dtype": CLEAN.replace("fp16", "torch.float16").encode(),
    "no-break spaces": CLEAN.replace(" ", "\xa0").encode(),
    "markers": f"---\n{CLEAN}---\n".encode(),
    "anchors": ANCHORED.encode(),
}


def planned(source, **options):
    return [(item.arch, item.variant.params["value"]) for item in needed_by_calls(source, **options)]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_artifacts(tmp_path, spelling):
    (path := tmp_path / "shapes").write_bytes(SPELLINGS[spelling])
    assert planned(path) == [(card, value) for card in ("sm120", "sm90") for value in (1, 41, 42)]


def entry(*lines):
    return "arch: sm90\nkernels:\n  - op: toy\n" + "".join(f"    {line}\n" for line in lines)


BOMB = "x-0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"x-{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]\n" for level in range(1, 12)
)
DEEP_ALIASES = "x-0: &a0 [1]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))
MISTAKES = [
    (entry("token: 5"), 4, "unknown key 'token' in toy; did you mean 'tokens'"),
    (entry("heads: 5"), 4, "unknown key 'heads' in toy"),
    (entry("tokens: 5", "Tokens: 6"), 5, "duplicate key 'tokens'; remove it here or on line 4"),
    (entry("tokens: {min: 1, maxx: 2}"), 4, "did you mean 'max'"),
    (entry("tokens: {min: 9, max: 2}"), 4, "min 9 is above max 2"),
    (entry("tokens: {min: 0}"), 4, "tokens must be from 1 to"),
    (entry("tokens:", "  - 5", "  - -1"), 6, "tokens must be from 1 to 2147483647, got -1"),
    (entry("tokens: 32,760"), 4, "thousands as 32_760"),
    (entry("tokens: [4,096]"), 4, "4,096 reads as two numbers: write thousands as 4_096"),
    (entry("tokens: {min: 1, max: 32,768}"), 4, "write thousands as 32_768"),
    (entry("arch: sm90, sm100"), 4, "arch has several values in 'sm90, sm100': write them as a list"),
    (entry("dtype: bf16, fp16"), 4, "dtype has several values"),
    ("arch: sm90\nkernels: [{op: toy, dtype: bf16, fp16}]", 2, "write several as a list"),
    ("arch: sm90\nkernels:\n  - op:toy\n", 3, "space after the colon in 'op:toy'"),
    ("arch: sm90\nkernels: [{op:fill}]\n", 2, "space after the colon in 'op:fill'"),
    ("arch:sm90\nkernels: [{op: toy}]\n", 2, "space after the colon in 'arch:sm90'"),
    ("arch: sm90\nkernels:\n", 2, "kernels has no value"),
    (f"x-a: &a {'K' * 180_000}\nx-b: [{'{*a : 1},' * 6000}]", 2, "with aliases expanded"),
    (entry("tokens: 4.000"), 4, "must be a whole number"),
    (entry("tokens: auto"), 4, "must be a whole number"),
    (entry("tokens: " + "9" * 5000), 4, "must be a whole number"),
    (entry("tokens:"), 4, "tokens has no value"),
    (entry("tokens: []"), 4, "tokens is an empty list"),
    (entry("dtype: bf17"), 4, "did you mean 'bf16'"),
    (entry("dtype: {min: 1}"), 4, "must be a single value"),
    (entry("arch: sm75"), 4, "unsupported architecture 'sm75'"),
    (entry("arch: sm80", "dtype: fp8"), 3, "toy on sm80: fp8 needs sm89"),
    (entry("arch: sm80", "dtype: [bf16, fp8]"), 5, "toy on sm80 with dtype fp8: fp8 needs sm89"),
    (entry().replace("toy", "toi"), 3, "unknown op 'toi'; did you mean 'toy'"),
    (entry().replace("op: toy", "tokens: 5"), 3, "needs an `op:`"),
    (entry().replace("kernels", "kernel"), 2, "did you mean 'kernels'"),
    (entry() + "\ttokens: 5\n", 4, "indent with spaces"),
    (entry() + "---\n" + entry(), 5, "a second document"),
    ("version: 2\nnovel: 1\n", 1, "upgrade jitattn"),
    ("arch: sm90\n", 1, "needs a `kernels:` list"),
    ("- op: toy\n", 1, "must be a mapping"),
    ("# nothing\n", 1, "the file is empty"),
    ("arch: sm90\n\x01", 2, "not a text file"),
    ("kernels: &loop [*loop]\n", 1, "no finished anchor"),
    (BOMB, 5, "limit of 20000 values"),
    (DEEP_ALIASES, 15, "limit of 16 levels"),
    ("kernels: " + "[" * 17 + "]" * 17, 1, "limit of 16 levels"),
    ("kernels: " + "[" * 100_000, 1, "nest"),  # the parser's own limit may come first
    ("#" * 300_000, 1, "limit of 256 KiB"),
    (entry(f"batch: {[*range(1, 401)]}", f"tokens: {[*range(1, 401)]}"), 3, "160000 combinations"),
]


@pytest.mark.parametrize(("text", "line", "cause"), MISTAKES, ids=[cause for *_, cause in MISTAKES])
def test_a_mistake_exits_2_with_the_line_before_anything_is_built(cli, write, tmp_path, text, line, cause):
    path = write("wrong.yaml", text)
    result = cli("warmup", "--shapes", path)
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith(f"error: {path}:{line}: ") and cause in result.err
    assert len(result.err) < 500 and not (tmp_path / "cache").exists()


@settings(max_examples=25)
@given(st.integers(1, 999), st.integers(0, 999))
def test_a_number_with_a_thousands_comma_is_never_split_in_silence(cli, write, high, low):
    result = cli("warmup", "--dry-run", "--shapes", write("s.yaml", entry(f"tokens: [{high},{low:03}]")))
    assert f"write thousands as {high}_{low:03}" in result.err and result.code == (2 if low < 100 else 0)


def test_two_sizes_with_a_space_or_in_json_need_no_warning(cli, write):
    as_json = '{"arch":"sm90","kernels":[{"op":"toy","tokens":[64,128]}]}'
    for text in (entry("tokens: [64, 128]"), as_json):
        result = cli("warmup", "--dry-run", "--shapes", write("s.yaml", text))
        assert (result.code, result.err) == (0, "") and result.out.endswith("3 to build, 0 cached\n")


@pytest.mark.parametrize("spelling", ["bfloat16", "torch.bfloat16", "BF16"])
def test_every_field_of_dtypes_takes_every_spelling(spelling):
    def digests(dtype):
        kernels = [{"op": "combine", "dtype": dtype, "out_dtype": dtype}]
        return [item.digest for item in needed_by_calls({"arch": "sm90", "kernels": kernels})]

    assert digests(spelling) == digests("bf16") != digests("fp16")


def test_the_edges_of_a_built_in_operator_do_not_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("jitattn.shapes.needs.MAX_COMBINATIONS", 3)
    kernel = {"op": "mla_decode", "page_size": 64, "heads": {"min": 1, "max": 128}}
    assert needed_by_calls({"arch": "sm90", "kernels": [{**kernel, "batch": [1, 2, 3]}]})
    with pytest.raises(ShapesError, match="4 combinations"):
        needed_by_calls({"arch": "sm90", "kernels": [{**kernel, "batch": [1, 2, 3, 4]}]})


def test_a_file_name_cannot_drive_the_terminal(cli):
    result = cli("warmup", "--shapes", "\x1b[31m[bold]é.yaml")
    assert (result.code, result.err) == (2, "error: \\x1b[31m[bold]é.yaml: No such file or directory\n")


def test_omitted_fields_mean_every_size_or_the_default():
    assert planned({"arch": 90, "kernels": [{"op": "toy"}]}) == [("sm90", value) for value in (1, 10, 11, 12)]
    assert len(needed_by_calls({"arch": 90, "kernels": [{"op": "trouble"}]})) == 5
    assert len(needed_by_calls({"arch": 90, "kernels": [{"op": "fill", "value": "auto"}]})) == 64


def test_an_entrys_arch_replaces_the_files_and_narrows_the_command_lines(monkeypatch):
    kernels = [{"op": "fill", "value": 1}, {"op": "fill", "value": 2, "arch": "sm120"}]
    assert planned({"arch": "sm90", "kernels": kernels}) == [("sm120", 2), ("sm90", 1)]
    assert planned({"kernels": kernels}, arch=["sm100"]) == [("sm100", 1)]
    assert planned({"kernels": kernels}, arch="sm120@sm90") == [("sm120@sm90", 1), ("sm120@sm90", 2)]
    monkeypatch.setattr(driver, "probe", lambda: {"capabilities": [[8, 9], [8, 9]]})
    assert planned({"kernels": kernels}) == [("sm120", 2), ("sm89", 1)]
    monkeypatch.setattr(driver, "probe", lambda: {"capabilities": []})
    with pytest.raises(ShapesError, match="no GPU is visible"):
        needed_by_calls({"kernels": kernels})


@given(ends=st.tuples(st.integers(1, 1200), st.integers(1, 1200)).map(sorted))
def test_a_range_plans_exactly_what_its_calls_need(ends):
    keys = (TOY.complete(KernelKey("toy", "sm90", tokens=length)) for length in range(ends[0], ends[1] + 1))
    shapes = {"arch": "sm90", "kernels": [{"op": "toy", "tokens": {"min": ends[0], "max": ends[1]}}]}
    assert {item.variant for item in needed_by_calls(shapes)} == {
        variant for key in keys for variant in TOY.rule(key)
    }


@given(st.sampled_from(list(arch.TARGETS)), st.sampled_from(list(arch.TARGETS)))
def test_a_pairing_survives_splitting_and_joining(kernels, card):
    pairing = arch.parse(f"{kernels.upper()}@{arch.TARGETS[card]}")
    assert arch.split(pairing) == (kernels, arch.TARGETS[card]) and arch.join(*arch.split(pairing)) == pairing


@given(
    start=st.integers(0, len(ANCHORED)),
    cut=st.integers(0, 8),
    junk=st.text(":-[]{}&*!?,'\"\n\t\0 1a", max_size=4),
)
@pytest.mark.parametrize("libyaml", [True, False])
def test_a_mangled_file_is_planned_or_refused_and_never_crashes(
    tmp_path, monkeypatch, libyaml, start, cut, junk
):
    if not libyaml:
        monkeypatch.delattr(document.yaml, "CSafeLoader", raising=False)
    (path := tmp_path / "mangled").write_text(ANCHORED[:start] + junk + ANCHORED[start + cut :])
    try:
        assert needed_by_calls(path, arch="sm90")
    except ShapesError as error:
        assert str(error).startswith(f"{path}:")


def test_an_entry_point_supplies_an_operator(package, caplog):
    package("plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1\n")
    package("plugin-1.dist-info/entry_points.txt", "[jitattn.operators]\nbroken = absent\nmine = plugged\n")
    package(
        "plugged.py", "import jitattn, toys\njitattn.Operator('plugged', toys.FILL.rule, toys.FILL.fields)"
    )
    assert planned({"arch": "sm90", "kernels": [{"op": "plugged", "value": 4}]}) == [("sm90", 4)]
    assert "cannot import absent" in caplog.text
