"""Reports, plots and the start-up benchmark's parts. The times here are made up; nothing is measured."""

import json
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import support
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

from jitattn.harness import peers, problems, timing
from jitattn.harness.bench import measure, reports, runner, startup
from jitattn.harness.problem import Benchmark, Measure, Problem

HOST = {"gpu": "Toy GPU", "kernels": "sm90", "torch": "2"}


def row(op, case, microseconds, **peers):
    return {"op": op, "case": case, "microseconds": microseconds, "peers": peers, "figures": {}}


def saved(write, name, *results, **changes):
    return write(name, json.dumps({"format": 1, **HOST, "results": results, **changes}))


def texts(path):
    return {element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")}


def test_the_manuals_example_merges_reports_and_plots_them(cli, write, tmp_path, monkeypatch):
    first = [
        row("startup", "wait", 1500, Slow=4e6),
        row("toy", "a", 10, Peer=90),
        row("toy", "b", 10, Peer=5),
    ]
    second = [row("toy", "a", 10, Peer=20, Worse=70), row("lone", "c", 30)]
    saved(write, "first/bench.json", *first)
    saved(write, "second/bench.json", *second)
    monkeypatch.chdir(tmp_path)
    command = re.search(r"^jitattn (bench --from .*)", (support.ROOT / "docs/reference.md").read_text(), re.M)
    result = cli(*command[1].split())
    assert result.code == 0 and "toy b: 10.0 µs, 0.50x Peer (5.0 µs)" in result.out
    merged = json.loads((tmp_path / "merged/bench.json").read_bytes())
    assert merged["results"] == [first[0], second[0], first[2], second[1]]
    assert texts("merged/bench.svg") >= {"1.5 ms", "4 s", "toy / Peer", "0.50x to 2.00x", "lone c", "30 µs"}
    assert cli("bench", "--from", "merged/bench.json", "--json").json == merged


def test_a_long_label_does_not_push_the_legend_over_the_title(cli, write, tmp_path, monkeypatch):
    figures = []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kw: (figures.append(args[0]), save(*args, **kw)))
    report = saved(
        write,
        "bench.json",
        row("startup", "wait", 1500, **{startup.PEER: 4e6}),
        row("paged_features", "R=2 s_q=2048 L=8192 H=32/16 D=128 softcap=50", 900),
    )
    assert cli("bench", "--from", report, "--output", tmp_path / "plot").code == 0
    (figure,) = figures
    figure.draw_without_rendering()
    for axes in figure.axes:
        (title,) = (x for x in axes.findobj(Text) if x.get_text() == axes.get_title("left"))
        assert title.get_window_extent().x1 < axes.get_legend().get_window_extent().x0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "its format is 2"),
        ({"gpu": "Other"}, "was measured with gpu: Other"),
        ({"results": [{"op": "toy"}]}, "it has no 'case'"),
        ({"results": [row("toy", "a", 0)]}, "not a positive number"),
        ({"results": 3}, "is not a report"),
    ],
)
def test_a_report_that_does_not_fit_is_refused(cli, write, changes, message):
    result = cli("bench", "--from", saved(write, "a"), "--from", saved(write, "b", **changes))
    assert result.code == 2 and message in result.err


def test_bad_arguments_are_named(cli, write):
    for arguments, message in (
        (["starup"], "did you mean 'startup'"),
        (["--from", "absent.json"], "--from absent.json"),
        (["combine", "--from", saved(write, "a")], "takes no OP"),
    ):
        result = cli("bench", *arguments)
        assert result.code == 2 and message in result.err


def test_a_run_saves_each_result_even_if_a_later_one_fails(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MEASURE", "toys.bench:measure")
    failed = cli("bench", "combine", "--case", "fail", "--output", tmp_path / "failed")
    assert failed.code == 1 and "combine b: out of luck" in failed.err and "crashed: SIGKILL" in failed.err
    result = cli("bench", "combine", "--quick", "--json", "--output", tmp_path / "whole")
    assert result.json == {"format": 1, **HOST, "results": [row("combine", "a", 10, Peer=20)]}
    assert result.json == json.loads((tmp_path / "failed/bench.json").read_bytes())
    assert "2.00x" in texts(tmp_path / "whole/bench.svg")


def test_chosen_cases_are_timed_beside_their_peers_unless_they_are_wrong(monkeypatch):
    """Each toy call returns its own microseconds."""

    def sizes(error):
        def check(result):
            yield Measure("gap", error, 1)

        made = Problem(lambda: 10, check, 5e6, 2e4, lambda: {"Peer": lambda: 30})
        return SimpleNamespace(make=lambda device: made)

    cases, events = {"a bad": sizes(2), "a good": sizes(0), "other": sizes(0)}, []
    module = SimpleNamespace(bench=lambda seed: {"combine": Benchmark(cases, graph=False)})
    turns = timing.take_turns
    monkeypatch.setattr(
        timing, "take_turns", lambda *args: turns(*args, sample=lambda call, count: [call()] * count)
    )
    monkeypatch.setattr(problems, "module_of", lambda name: module)
    monkeypatch.setattr(measure.problem, "preload", list)
    for name in ("is_available", "get_device_name", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: "yes")
    measure.main(lambda **event: events.append(event), ["combine"], "sm90", False, ["a "], 0)
    assert events[1:] == [
        {"failure": "combine a bad: JitAttnError: the result is wrong: gap is 2, over 1"},
        {**row("combine", "a good", 10, Peer=30), "figures": {"GB/s": 2, "TFLOP/s": 0.5}},
    ]


def test_startup_alone_needs_no_kernels_built_beforehand(monkeypatch):
    events = []
    monkeypatch.setattr(startup, "run", lambda quick: [reports.Result("startup", "wait", 5, {}, {})])
    for name in ("is_available", "get_device_name"):
        monkeypatch.setattr(torch.cuda, name, lambda: "yes")
    measure.main(lambda **event: events.append(event), ["startup"], "sm90", False, [], 0)
    assert events[1:] == [row("startup", "wait", 5)]


def test_an_absent_peer_is_left_out_in_silence_and_one_that_refuses_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(peers, "_MODULES", {"Absent": "json.absent", "Present": "json"})
    assert peers.peer("Absent", lambda module: list) == {} and not support.warnings_in(caplog)
    assert peers.peer("Present", lambda module: list) == {"Present": list}
    assert peers.peer("Present", lambda module: module.dumps) == {}
    (warning,) = support.warnings_in(caplog)
    assert warning.startswith("Present is left out: TypeError")


def test_each_call_leads_equally_many_rounds():
    def sample(call, count):
        order.append(call)
        return [1.0] + [10.0] * (count - 1)

    order = []
    rounds = timing.take_turns({name: name for name in "abc"}, 8, 3000, sample)
    assert "".join(order[3:]) == "abcbcacab" * 3 and rounds["b"] == [10.0] * 9


def test_the_summary_is_over_each_cases_fastest_peer(cli, write):
    def step(case, rate, **peers):
        return {**row("drawn_steps", case, 100, **peers), "figures": {"GB/s": rate}}

    steps = [step("decode", 3000, A=400, B=200), step("drafts", 2000, A=100), step("decode alone", 4000)]
    result = cli("bench", "--from", saved(write, "a", *steps, step("chunks", 2900, A=50)))
    assert result.out.splitlines()[-3:] == [
        "drawn_steps, 3 of 4 cases over their fastest peer: geometric mean 1.00x, worst 0.50x (chunks)",
        "drawn_steps with no prefill chunk, 2 of 3 cases over their fastest peer: "
        "geometric mean 1.41x, worst 1.00x (drafts)",
        "drawn_steps with no prefill chunk, 2 cases over 256 MB: 3,000 to 4,000 GB/s",
    ]


@pytest.mark.parametrize("has_dsl", [True, False])
def test_startup_pairs_each_wait_with_the_peers(has_dsl, monkeypatch):
    runs = []

    def process(lengths, per_shape, **variables):
        runs.append(variables)
        seconds = 100 if per_shape else 1 if variables.get("JITATTN_ON_MISS") == "error" else 10
        calls = [2 * seconds, seconds, seconds]
        return {
            "first": 3 * seconds,
            "calls": calls,
            "norms": [1, 2, 3],
            "compiles": [2 * (seconds == 10)] * 3,
        }

    monkeypatch.setattr(startup, "_process", process)
    monkeypatch.setattr(startup.importlib.util, "find_spec", lambda name: has_dsl)
    results = {x.case: (x.microseconds, *x.peers.values(), x.figures["compiles"]) for x in startup.run(False)}
    if has_dsl:
        assert runs[0]["JITATTN_CACHE_DIR"] == runs[1]["JITATTN_CACHE_DIR"]
        assert results["process start to first result, cold cache"] == (30e6, 300e6, 2)
        assert results["first call, after imports, warm cache"] == (2e6, 200e6, 0)
        assert results["each new length, cold cache"] == (10e6, 100e6, 0)
    else:
        assert list(results.values()) == [(3e6, 0), (2e6, 0), (1e6, 0)]


@pytest.mark.compiler
def test_the_startup_peer_compiles_for_an_exact_shape():
    code = """if True:
        import torch
        from jitattn.harness.bench import per_shape
        from jitattn.core import arch
        from jitattn import sol_attn
        arch.sm_count, arch._card, built = lambda device: 132, lambda device: "sm90", []
        real = per_shape.compile_for
        per_shape.compile_for = lambda *call: built.append(real(*call)) or (lambda *values: None)
        per_shape.install()
        torch.Tensor.is_cuda = True
        sol_attn(*torch.empty(3, 1, 5000, 12, 128, dtype=torch.bfloat16))
        print(len(built))"""
    assert support.python(code) == "2"
