"""From recorded traffic to a shapes file."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Child, values
from toys import TOY

from jitattn import KernelKey, Operator, Size, Variant
from jitattn.runtime import traffic_log
from jitattn.shapes.from_logs import read_log, summarise
from jitattn.shapes.needs import needed_by_calls

UNDECLARED = Operator(
    "undeclared", lambda key: [Variant("toys.fill:build", value=key.tokens // 50)], {"tokens": Size()}
)


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("JITATTN_RECORD", str(tmp_path / "calls.jsonl"))
    return tmp_path / "calls.jsonl"


def write_calls(path, keys, operator=TOY):
    recorder = traffic_log.TrafficLog(str(path))
    for key in map(operator.complete, keys):
        recorder.add(key, operator.rule(key))


def lengths(tokens):
    return (KernelKey("toy", "sm90", tokens=length) for length in tokens)


def test_calls_become_a_compact_file_that_the_cache_serves(cli, log, gpus, compiles, write):
    for length in range(40, 400):
        TOY.load(0, 1 + length % 2, length, "bf16", False)
    TOY.load(1, 1, 5000, "fp16", True)
    result = cli("shapes", log)
    assert result.out.splitlines() == [
        "version: 1",
        "arch: [sm120, sm90]",
        "kernels:",
        *("  - op: toy", "    arch: [sm120]", "    batch: 1", "    tokens: 5000"),
        *("    dtype: fp16", "    causal: true"),
        *("  - op: toy", "    arch: [sm90]", "    batch: [1, 2]", "    tokens: {min: 40, max: 399}"),
        *("    dtype: bf16", "    causal: false"),
    ]
    assert cli("check", "--shapes", write("made.yaml", result.out)).out == "5 cached, 0 missing\n"


CALLS = st.builds(
    KernelKey,
    st.just("toy"),
    st.sampled_from(["sm90", "sm120", "sm120@sm90"]),
    batch=st.integers(1, 9),
    tokens=st.sampled_from([1, 5, 50, 99, 100, 999, 1000, 4000, 70_000]),
    dtype=st.sampled_from(["bf16", "fp16"]),
    causal=st.booleans(),
)


@given(st.lists(CALLS, min_size=1, max_size=30))
def test_the_summary_needs_exactly_what_the_calls_did(log, keys):
    log.unlink(missing_ok=True)
    write_calls(log, keys)
    needed = {(key.target, variant) for key in keys for variant in TOY.rule(key)}
    assert {(item.target, item.variant) for item in needed_by_calls(summarise([log]))} == needed


def test_a_rule_with_undeclared_edges_is_still_covered(log):
    write_calls(log, (KernelKey("undeclared", "sm90", tokens=length) for length in range(1, 200)), UNDECLARED)
    assert [item.variant.params["value"] for item in needed_by_calls(summarise([log]))] == [0, 1, 2, 3]


def test_many_processes_share_a_log_and_a_restart_adds_nothing(log, caplog):
    for child in [
        Child(write_calls, log, lengths(range(1 + 50 * rank, 300 + 50 * rank))) for rank in range(8)
    ]:
        child.result()
    lines = log.read_text().splitlines()
    assert {json.loads(line)["fields"]["tokens"] for line in lines if line} == set(range(1, 650))
    assert {key.tokens for key in read_log(log)} == set(range(1, 650)) and not caplog.text
    write_calls(log, lengths(range(1, 650)))
    assert log.read_text().splitlines() == lines


def test_a_log_stops_growing_but_still_takes_a_new_bucket(log):
    write_calls(log, lengths([*range(1000, 21_000), 5]))
    assert traffic_log.DETAIL_BYTES <= log.stat().st_size < traffic_log.DETAIL_BYTES + 1000
    assert json.loads(log.read_text().splitlines()[-1])["fields"]["tokens"] == 5


@pytest.mark.parametrize(
    "obstacle", [Path.mkdir, lambda path: path.write_bytes(bytes(traffic_log.MAX_BYTES))]
)
def test_a_log_that_cannot_grow_costs_one_warning_and_no_call(log, gpus, compiles, caplog, obstacle):
    obstacle(log)
    assert [values(TOY.load(0, 1, length, "bf16", False)) for length in (1, 2)] == [[1, 10]] * 2
    assert caplog.text.count("no longer logging") == 1


def test_a_torn_line_is_skipped_and_another_kind_of_file_is_refused(cli, log, shapes):
    write_calls(log, lengths([1, 2]))
    os.truncate(log, log.stat().st_size - 30)
    write_calls(log, lengths([3]))
    result = cli("shapes", log, "--json")
    assert result.json["kernels"][0]["tokens"] == [1, 3] and f"{log}:2: skipping a torn line" in result.err
    assert cli("shapes", shapes) == (
        2,
        "",
        f"error: {shapes}:1: this is not a line of a JITATTN_RECORD log\n",
    )


@given(st.data())
def test_zeros_from_a_power_cut_cost_only_the_calls_that_they_overwrote(log, data):
    log.unlink(missing_ok=True)
    write_calls(log, lengths([1, 2, 3]))
    whole = log.read_bytes()
    start = data.draw(st.integers(0, len(whole)).filter(lambda at: at != 1))  # `{` and a zero is UTF-16
    stop = start + data.draw(st.integers(2, 300))
    log.write_bytes(damaged := whole[:start] + bytes(stop - start) + whole[stop:])
    intact = [number for number, line in enumerate(whole.splitlines(), start=1) if line in damaged]
    assert [key.tokens for key in read_log(log)] == intact


def test_a_call_that_was_joined_to_a_torn_line_is_kept(cli, log):
    write_calls(log, lengths([1, 2]))
    first, second = log.read_bytes().splitlines()
    log.write_bytes(first[:50] + second + b"\n" + bytes(300))
    result = cli("shapes", log, "--json")
    assert result.json["kernels"][0]["tokens"] == 2 and result.err.count("skipping a torn line") == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"tokens": 7', '"tokens": "n/a"', "tokens must be an integer"), ("arch", "card", "it has no 'arch'")],
)
def test_a_whole_line_that_is_wrong_is_refused_and_not_taken_for_torn(cli, log, old, new, cause):
    write_calls(log, lengths([1, 7]))
    log.write_text(log.read_text().replace(old, new))
    result = cli("shapes", log)
    assert result.code == 2 and cause in result.err
