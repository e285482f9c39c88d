"""`jitattn tune` and the travels of its records, with a toy operator and a scripted stopwatch."""

import functools
import http.server
import importlib
import json
import os
import random
import signal
import subprocess
import sys
import threading

import pytest
import support
from support import values, warnings_in
from toys.race import config as toy
from toys.race.config import RACE

import jitattn
from jitattn.cache_tools.entry import Entry, is_evidence
from jitattn.cache_tools.store import Store
from jitattn.core import arch, toolchain
from jitattn.harness import problems
from jitattn.harness.tune import measure, processes
from jitattn.harness.tune.verdict import decide
from jitattn.runtime import driver, manager, registry, tuning_records

CALLERS_CACHES = [os.environ.get(name) for name in ("JITATTN_CACHE_DIR", "JITATTN_CACHE_LAYERS")]
SHAPES = {"arch": "sm90", "kernels": [{"op": "race"}]}
H100 = {"cuda": 13000, "capabilities": [[9, 0]], "models": ["Toy H100"]}


@pytest.fixture
def race(cli, write, monkeypatch, tmp_path, gpus, compiles):
    """Tunes under a script. `race.shapes` is the file, and `race.calls()` what the children ran."""
    monkeypatch.setattr(driver, "probe", H100.copy)
    monkeypatch.setattr(processes, "STOPWATCH", "toys.race.workloads:Stopwatch")
    monkeypatch.setenv("RACE_LOG", log := write("race.log", ""))

    def run(script, *options):
        monkeypatch.setenv("RACE", json.dumps(script))
        return cli("tune", "--shapes", run.shapes, *options)

    run.shapes = write("race.yaml", json.dumps(SHAPES))
    run.calls = lambda: [line.split() for line in (tmp_path / log).read_text().splitlines()]
    return run


@pytest.fixture
def move_to(monkeypatch, tmp_path):
    """Become a new process on a host with this cache, no compiler and these variables."""

    def move(folder, **variables):
        for name, value in {"CACHE_DIR": tmp_path / folder, "ON_MISS": "error", **variables}.items():
            monkeypatch.setenv(f"JITATTN_{name}", str(value))
        manager.reset()

    return move


def serving(tokens=500, splits=1, device=0):
    config, functions = RACE.select(device, tokens, splits)
    assert values(functions) == [config.value + 10 * (splits > 1)]
    assert (RACE.config_of(device, tokens, splits), RACE.load(device, tokens, splits)) == (config, functions)
    return config.name


def long_record(pairing="sm90", card="Toy H100"):
    return tuning_records.names("race", pairing, card, "long", RACE.fingerprint(pairing, "long"))[
        toolchain.DSL_VERSIONS.index(toolchain.dsl_version())
    ]


def outcomes(result):
    return {row["class"]: (row["status"], row.get("winner")) for row in result.json["classes"]}


def faults(result, shape_class):
    (row,) = (row for row in result.json["classes"] if row["class"] == shape_class)
    return {name: fault["status"] for name, fault in row["faults"].items()}


def without_compiler(compiles):
    def refuse(artifact):
        raise jitattn.JitAttnError("the CuTe DSL is not installed")

    compiles.before = refuse


def test_calls_follow_the_winner_of_their_class_on_that_card_alone(race, monkeypatch):
    assert serving() == "plain"
    result = race({"wide long": 50, "twin short": 80, "deep": 99})
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.code == 0 and lines[1:3] == [
        "race long plain 100.0 wide 50.0 2.00x tuned",
        "race short plain 100.0 twin 80.0 1.25x tuned",
    ]
    assert "[2/2] tuned race short: twin 1.25x" in result.err
    assert len({pid for pid, _, _ in race.calls()}) == 1
    assert [serving(7), serving(100), serving(9999), serving(device=1)] == ["twin", "wide", "wide", "plain"]
    assert serving(splits=2) == "plain"  # the winner's split kernel was never checked
    with RACE.force("deep"):
        assert serving() == "deep"
    with arch.use_kernels_of("sm120"):
        assert serving() == "plain"
    monkeypatch.setattr(arch, "card_model", lambda device: "Toy H200")
    manager.reset()
    assert serving() == "plain"


def test_a_call_reads_its_record_once_and_imports_nothing_heavy(race, monkeypatch):
    race({"wide": 50})
    assert serving() == "wide"
    monkeypatch.setattr(Store, "read", None)
    assert serving(501) == "wide"
    code = """if True:
        import sys
        from jitattn.core import arch, toolchain
        from toys.race.config import RACE
        arch._card, arch.card_model = lambda index: "sm90", lambda index: "Toy H100"
        heavy = {"jitattn.cache_tools.locks", "yaml", "fsspec", "torch", "jitattn.harness", "jitattn.shapes"}
        print(RACE.config_of(0, 500, 1).name, heavy & set(sys.modules))"""
    assert support.python(code) == "wide set()"


def test_exact_sizes_are_timed_and_other_kernels_of_a_range_are_checked(race):
    race({})
    kernels = [{"op": "race", "tokens": [123, {"min": 1000, "max": 2000}], "splits": {"min": 1, "max": 4}}]
    (row,) = jitattn.tune({"kernels": kernels})["classes"]
    timed = {workload["case"]: len(workload["microseconds"]) for workload in row["workloads"]}
    assert timed == {"T=123 splits=1": 4, "T=1000 splits=1": 4, "T=123 splits=2": 0}
    assert (row["status"], row["winner"]) == ("tuned", None)


def test_kernels_of_tunes_another_architectures_configs(race):
    assert race({"wide": 50}, "--kernels-of", "sm120", "--json").json["arch"] == "sm120@sm90"
    assert serving() == "plain"
    with arch.use_kernels_of("sm120"):
        assert serving() == "wide"


@pytest.mark.parametrize(
    ("conduct", "status", "later", "children"),
    [
        ("wrong", "wrong", "wrong", 1),
        ("crashes", "crashed", "not run", 2),
        ("raises", "raised", "not run", 2),
        ("hangs", "timed out", "not run", 2),
        ("hangs when timed", "timed out", "not run", 2),
    ],
)
def test_a_faulty_candidate_is_reported_and_spoils_nothing(race, conduct, status, later, children):
    result = race({"wide": conduct, "deep": 60}, "--json", "--timeout", 1.5 if "hangs" in conduct else 60)
    assert result.code == 0 and set(outcomes(result).values()) == {("tuned", "deep")}
    assert (faults(result, "long"), faults(result, "short")) == ({"wide": status}, {"wide": later})
    pids = {int(pid) for pid, _, _ in race.calls()}
    assert len(pids) == children and not any(map(support.is_running, pids))
    assert f"wide {status}: " in race({}).out


def test_a_faulty_default_is_replaced_even_by_a_slower_config(race):
    result = race({"plain": "wrong", "twin": 300, "wide": 200, "deep": 400})
    assert result.code == 0 and "plain wrong: gap is 2, over 1" in result.out
    assert serving() == "wide"


def test_a_class_that_cannot_be_tuned_fails_the_run_and_loses_no_other(race):
    result = race({"inputs long": True, "wide short": 10}, "--json")
    assert result.code == 1 and outcomes(result) == {"long": ("failed", None), "short": ("tuned", "wide")}
    with pytest.raises(jitattn.JitAttnError, match="MemoryError: no room"):
        jitattn.tune(SHAPES)


def test_a_child_that_cannot_start_is_tried_once(race, monkeypatch):
    monkeypatch.setattr(processes, "STOPWATCH", "toys.absent:Stopwatch")
    result = race({})
    assert result.code == 1 and "race, 2 classes: failed: raised before any config ran" in result.out


def test_a_rerun_skips_finished_classes_unless_told_or_given_a_new_candidate(race, monkeypatch, compiles):
    race({"wide": 50})
    ran = race.calls()
    assert set(outcomes(race({"deep": 50}, "--json")).values()) == {("present", "wide")}
    assert race.calls() == ran
    assert set(outcomes(race({"deep": 50}, "--json", "--redo")).values()) == {("tuned", "deep")}
    assert serving() == "deep"
    monkeypatch.setattr(toy, "CONFIGS", [*toy.CONFIGS, toy.Config("new", "sm80", 4)])
    assert race({}, "--json").json["tuned"] == 2


def test_a_budget_stops_the_run_and_the_next_goes_on(race):
    result = race({"plain": "hangs"}, "--budget", 0.3)
    assert result.code == 1 and "nothing was tuned" in result.err and "the budget ran out" in result.out
    assert race({}, "--json").json["tuned"] == 2


def test_ctrl_c_stops_the_child_and_keeps_what_is_finished(race, cli, store):
    cli("warmup", "--shapes", race.shapes, "--candidates")
    code = f"""if True:
        from jitattn import cli
        from jitattn.runtime import driver
        from jitattn.harness.tune import processes
        driver.probe, processes.STOPWATCH = {H100}.copy, "toys.race.workloads:Stopwatch"
        cli.main(["tune", "--shapes", {race.shapes!r}, "--module", "toys.race.config"])"""
    environment = support.environment(RACE=json.dumps({"wide long": 50, "deep short": "hangs"}))
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, "-c", code], env=environment, preexec_fn=restore) as process:
        try:
            support.wait_until(
                lambda: store.manifest(long_record()) and ["deep", "50"] in [x[1:] for x in race.calls()]
            )
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert not support.is_running(int(race.calls()[-1][0]))
    assert outcomes(race({}, "--json")) == {"long": ("present", "wide"), "short": ("tuned", None)}


def test_a_host_with_no_compiler_tunes_what_was_prebuilt(race, cli, compiles, store):
    without_compiler(compiles)
    result = race({})
    assert result.code == 1 and "the default, plain, is unavailable" in result.out
    compiles.before = lambda artifact: None
    assert cli("warmup", "--shapes", race.shapes, "--json").json["built"] == 1
    without_compiler(compiles)
    result = race({"twin": 80, "wide": 10}, "--json")
    assert result.code == 0 and outcomes(result)["long"] == ("tuned", "twin")
    assert faults(result, "long") == {"wide": "unavailable", "deep": "unavailable"}
    assert race({}, "--json").json["present"] == 2
    compiles.before = lambda artifact: None
    assert jitattn.warmup(SHAPES, candidates=True)["built"] == 2
    without_compiler(compiles)
    assert outcomes(race({"twin": 80, "wide": 10}, "--json"))["long"] == ("tuned", "wide")


@pytest.mark.parametrize(
    ("tokens", "timed"),
    [({"min": 1}, [1, 100, 1000]), ({"min": 7, "max": 5000}, [7, 100, 5000]), (333, [333])],
)
def test_a_users_operator_is_tuned_on_its_own_problem(race, monkeypatch, tokens, timed):
    importlib.import_module("toys.doubling")
    monkeypatch.setattr(processes, "STOPWATCH", "toys.doubling:CpuStopwatch")
    rows = jitattn.tune({"kernels": [{"op": "doubling", "tokens": tokens}]})["classes"]
    assert sorted(int(x["case"].removeprefix("tokens=")) for row in rows for x in row["workloads"]) == timed
    assert {row["winner"] for row in rows} == {"quick"}
    assert any("relative L2 is 0.03, over 0.01" in row["faults"]["sloppy"]["detail"] for row in rows)


@pytest.mark.parametrize(
    ("problem", "code", "message"),
    [(None, 1, "race: skipped: it names no `problem`"), ("toys.absent:make", 2, "cannot be imported")],
)
def test_an_operator_whose_problem_is_missing_says_so(race, monkeypatch, problem, code, message):
    monkeypatch.setattr(RACE, "problem", problem)
    result = race({})
    assert result.code == code and message in result.out + result.err


@pytest.mark.parametrize(
    ("problem", "is_found"),
    [("toys.absent:make", False), ("toys.doubling:problm", False), ("toys.doubling:problem", True)],
)
def test_warmup_warns_of_a_problem_that_tune_would_not_find(race, cli, monkeypatch, problem, is_found):
    monkeypatch.setattr(RACE, "problem", problem)
    result = cli("warmup", "--shapes", race.shapes)
    assert result.code == 0 and (f"will not find the problem of race, {problem}" in result.err) != is_found
    assert cli("check", "--shapes", race.shapes).err == ""  # a server need not have that module


def test_operators_with_no_choice_are_skipped_with_a_word(race, cli, write):
    others = write("others.yaml", "kernels: [{op: toy}, {op: store_kv_cache}]")
    result = cli("tune", "--shapes", others)
    assert result.code == 1 and "nothing was tuned" in result.err
    assert "toy: skipped: it has one candidate" in result.out
    assert "store_kv_cache: skipped: it has one candidate" in result.out
    assert race({}, "--shapes", others).code == 0


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--budget", "0"], 2, "budget must be"),
        (["--timeout", "nan"], 2, "timeout must be"),
        (["--kernels-of", "sm70"], 2, "unsupported architecture"),
        (["--kernels-of", "sm120@sm90"], 2, "kernels_of must be one"),
        ([], 1, "needs a CUDA GPU"),
    ],
)
def test_what_cannot_run_says_why(race, monkeypatch, options, code, message):
    monkeypatch.setattr(driver, "probe", lambda: {"cuda": None, "capabilities": []})
    result = race({}, *options)
    assert result.code == code and message in result.err


@pytest.fixture
def b200(race, monkeypatch):
    """As `race`, on a card whose own family is unproven."""
    monkeypatch.setattr(driver, "probe", lambda: {**H100, "capabilities": [[10, 0]], "models": ["Toy B200"]})
    monkeypatch.setattr(arch, "_card", lambda device: "sm100")
    monkeypatch.setattr(arch, "card_model", lambda device: "Toy B200")
    monkeypatch.setenv("RACE_CARD", "sm100")
    return race


def test_an_unproven_family_serves_only_where_it_was_right_and_faster(b200, move_to, caplog):
    shapes = {**SHAPES, "arch": "sm100"}
    assert jitattn.warmup(shapes)["built"] == 3
    assert jitattn.preload(shapes, arch="sm100") == 1
    assert [serving(5), serving(500)] == ["plain", "plain"]
    (warning,) = warnings_in(caplog)
    assert "tcgen05 kernels are not admitted" in warning and "jitattn tune" in warning
    assert b200({"novel long": 50, "novel short": 99.5}, "--json").json["bug_report"] is None
    assert sum(call[1:] == ["novel", "500"] for call in b200.calls()) > measure.TRIAL_RUNS
    move_to("cache", ON_MISS="compile")
    assert [serving(5), serving(500)] == ["plain", "novel"] and warnings_in(caplog) == [warning]
    assert serving(splits=2) == "plain"  # that kernel had no trial


def test_only_a_card_of_the_family_needs_its_kernels_built(b200, cli):
    def planned(name, **options):
        return len(jitattn.warmup({**SHAPES, "arch": name}, dry_run=True, **options)["artifacts"])

    assert [planned(name) for name in ("sm103", "sm100@sm90", "sm100@sm120")] == [3, 1, 1]
    assert [planned(name, candidates=True) for name in ("sm103", "sm100@sm90", "sm100@sm120")] == [5, 5, 3]
    assert serving() == "plain" and cli("check", "--shapes", b200.shapes, "--arch", "sm100").code == 0


@pytest.mark.parametrize(
    ("conduct", "status", "detail"),
    [
        ("wrong", "wrong", "gap is 2"),
        ("wrong outside the sample", "wrong", "a row differs"),
        ("wrong late", "wrong", "1 of 93 repeated runs"),
        ("crashes late", "crashed", "SIGKILL"),
        ("hangs late", "timed out", "stopped after 1.5 s"),
    ],
)
def test_a_faulty_unproven_config_costs_only_a_report(b200, conduct, status, detail):
    result = b200({"novel": conduct, "newer": 80}, "--timeout", 1.5 if "hangs" in conduct else 60)
    assert result.code == 0 and [serving(5), serving(500)] == ["newer", "newer"]
    report = b200({}, "--json").json["bug_report"]  # a later run still has it
    assert report in result.out and f"race, long: novel {status}: {detail}" in report
    assert all(x in report for x in ("Toy B200 (sm100)", "CUDA 13.0", "case: T=500", "value=5"))


@pytest.mark.parametrize(("faulty", "other"), [("long", "short"), ("short", "long")])
def test_a_race_in_one_class_withdraws_the_kernel_from_the_others(b200, faulty, other):
    result = b200({f"novel {faulty}": "wrong late", f"novel {other}": 10}, "--json")
    assert faults(result, other) == {"novel": "withdrawn"} and [serving(5), serving(500)] == ["plain"] * 2
    assert {winner for _, winner in outcomes(b200({"novel": 10}, "--json")).values()} == {None}
    b200({"novel": 10}, "--redo")
    assert [serving(5), serving(500)] == ["novel"] * 2


def workload(candidates="ab", **rounds):
    return {"candidates": list(candidates), "rounds": rounds}


def test_the_default_stays_unless_another_wins_by_more_than_the_noise():
    assert decide([workload(a=[100] * 8, b=[99] * 8)], ()).winner is None
    assert decide([workload(a=[100] * 8, b=[95] * 8)], ()).winner == "b"
    assert decide([workload(a=[100] * 8, b=[80, 110] * 4)], ()).winner is None
    # A drift that both follow is no noise.
    assert decide([workload(a=[100, 200] * 4, b=[95, 190] * 4)], ()).winner == "b"
    draw = functools.partial(random.Random(0).gauss, 100, 5)
    equals = (workload(a=[draw() for _ in range(8)], b=[draw() for _ in range(8)]) for _ in range(200))
    assert sum(decide([each], ()).winner == "b" for each in equals) <= 10


def test_workloads_weigh_alike_and_each_has_its_own_default():
    small, large = workload(a=[10, 10], b=[20, 20]), workload(a=[1000, 1000], b=[800, 800])
    assert decide([small, large], ()).winner is None
    # Each size's own default is the best there, so neither should serve both.
    assert decide([small, {**large, "candidates": ["b", "a"]}], ()).winner is None
    verdict = decide([workload("ac", a=[10, 10], c=[20, 20]), large], ())
    assert verdict.winner == "b" and verdict.microseconds == pytest.approx((10 * 800) ** 0.5)


def test_planning_with_no_gpu_covers_the_winners_of_every_card(race, cli, move_to, monkeypatch, store):
    race({"wide": 50})
    monkeypatch.setattr(driver, "probe", lambda: {**H100, "models": ["Toy H200"]})
    race({"deep": 50})
    monkeypatch.setattr(driver, "probe", None)
    move_to("host")
    for name in filter(is_evidence, store.names()):
        Store(os.environ["JITATTN_CACHE_DIR"]).add(store.read(name))
    assert cli("check", "--shapes", race.shapes, "--json").json["missing"] == 3
    shards = [jitattn.warmup(SHAPES, shard=f"{index}/2")["built"] for index in (1, 2)]
    assert sum(shards) == 3 and cli("check", "--shapes", race.shapes).code == 0
    assert jitattn.preload(SHAPES, arch="sm90") == 3
    assert serving() == "wide" and jitattn.stats()["hits"]["cache"] == 3


def test_a_record_without_its_winner_does_not_make_a_warm_host_miss(race, move_to, store, caplog):
    race({"wide": 50})
    move_to("host")
    jitattn.warmup(SHAPES)
    Store(os.environ["JITATTN_CACHE_DIR"]).add(store.read(long_record()))
    assert [serving(500), serving(501)] == ["plain", "plain"]
    (warning,) = warnings_in(caplog)
    assert "run `jitattn warmup`" in warning


@pytest.mark.parametrize("narrowed", [False, True])
@pytest.mark.parametrize("way", ["bundle", "remote"])
def test_records_travel_and_the_newer_one_stands(race, cli, move_to, tmp_path, way, narrowed):
    only = ["--shapes", race.shapes] * narrowed

    def send(name):
        move_to("cache")
        where = ["export", tmp_path / name] if way == "bundle" else ["push", "--remote", tmp_path / name]
        assert cli("cache", *where, *only).code == 0

    def receive(name):
        move_to("host")
        where = (
            ["import", tmp_path / name] if way == "bundle" else ["pull", "--remote", tmp_path / name, *only]
        )
        assert cli("cache", *where).code == 0
        return serving()

    race({"wide": 50})
    send("old"), send("new")
    assert receive("new") == "wide"
    move_to("cache")
    race({"deep": 50}, "--redo")
    send("new")
    assert [receive("new"), receive("old")] == ["deep", "deep"]


def test_a_layer_serves_records_and_the_newest_copy_wins(race, move_to, store):
    race({"wide": 50})
    move_to("host", CACHE_LAYERS=store.root)
    assert serving() == "wide"
    race({"deep": 50}, "--redo")
    assert serving() == "deep"
    move_to("cache", CACHE_LAYERS=os.environ["JITATTN_CACHE_DIR"])
    assert serving() == "deep"


def test_only_a_cold_call_or_a_warmup_asks_the_remote(race, cli, move_to, store):
    race({"wide": 50})
    move_to("warm")
    jitattn.warmup(SHAPES)
    move_to("warm", REMOTE=store.root)
    assert serving() == "plain"
    assert jitattn.warmup(SHAPES)["built"] == 0
    move_to("warm", REMOTE="")
    assert serving() == "wide"
    move_to("cold", REMOTE=store.root)
    assert [serving(5), serving(500)] == ["wide", "wide"]
    move_to("preloading")
    assert jitattn.preload(SHAPES, arch="sm90") == 2 and serving() == "wide"


def test_a_web_server_is_asked_for_the_visible_cards_records(race, cli, move_to, store):
    pytest.importorskip("aiohttp")
    race({"wide": 50})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=store.root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        move_to("host")
        url = f"http://127.0.0.1:{server.server_port}"
        result = cli("cache", "pull", "--remote", url, "--shapes", race.shapes)
        server.shutdown()
    assert result.out == "4 pulled, 0 already present, 0 failed\n" and serving() == "wide"


def test_a_layers_record_needs_a_trusted_signature(race, cli, move_to, store, write, caplog):
    ed25519 = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.ed25519")
    from cryptography.hazmat.primitives.serialization import (
        Encoding,
        NoEncryption,
        PrivateFormat,
        PublicFormat,
    )

    key = ed25519.Ed25519PrivateKey.generate()
    private = write("key", key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode())
    public = write(
        "pub", key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    )
    jitattn.warmup(SHAPES, candidates=True)
    cli("cache", "sign", "--key", private)
    race({"wide": 50})
    move_to("host", CACHE_LAYERS=store.root, TRUSTED_KEYS=public)
    assert serving() == "plain" and len(warnings_in(caplog)) == 1
    cli("cache", "sign", "--key", private, "--cache-dir", store.root)
    manager.reset()
    assert serving() == "wide"


def test_gc_keep_spares_the_records_and_their_winners(race, cli):
    race({"wide": 50})
    result = cli("cache", "gc", "--max-size", 0, "--keep", race.shapes, "--json")
    assert (result.json["removed"], result.json["kept"]) == (1, 4) and serving() == "wide"


def record_states(cli):
    return {row["state"] for row in cli("cache", "ls", "--json").json["entries"] if "tuned" in row["path"]}


def doctor(cli, monkeypatch):
    monkeypatch.setattr("jitattn.cli.doctor._dsl", lambda: "")
    monkeypatch.setattr("jitattn.cli.doctor._packages", lambda: "")
    (row,) = (row for row in cli("doctor", "--json").json["checks"] if row["check"] == "tuning")
    return f"{row['status']}: {row['detail']}"


@pytest.mark.parametrize("change", ["kernel", "settings", "removed"])
def test_a_record_of_other_kernels_is_ignored_and_shown_as_stale(race, cli, monkeypatch, change):
    assert doctor(cli, monkeypatch).startswith("ok: Toy H100 is not tuned")
    race({"twin": 50})
    assert record_states(cli) == {"current"}
    assert doctor(cli, monkeypatch) == "ok: Toy H100 is tuned for 2 classes of shape"
    if change == "kernel":
        monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    else:
        twin = [toy.Config("twin", "sm90", 1)] * (change == "settings")
        monkeypatch.setattr(toy, "CONFIGS", [toy.CONFIGS[0], *twin, *toy.CONFIGS[2:]])
    manager.reset()
    assert serving() == "plain" and record_states(cli) == {"stale"}
    assert "2 records went stale" in doctor(cli, monkeypatch)
    assert race({}, "--json").json["tuned"] == 2


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (None, "does not match its checksum"),
        ({"version": 3}, "of version 3"),
        ({"winner": "absent"}, "damaged"),
        ({"configs": []}, "damaged"),
        ({"class": "short"}, "damaged"),
    ],
)
def test_a_bad_record_gives_one_warning_and_the_default(race, cli, store, caplog, spoil, cause):
    race({"wide": 50})
    if spoil:
        old = store.read(long_record())
        text = json.dumps(json.loads(old.payload) | spoil)
        store.add(Entry.seal(old.manifest["inputs"], {"revision": str(old.revision + 10**18)}, text.encode()))
    else:
        os.truncate(store.path(long_record()), 50)
    manager.reset()
    assert [serving(500), serving(501), serving(5)] == ["plain", "plain", "wide"]
    (warning,) = warnings_in(caplog)
    assert cause in warning and record_states(cli) == {"current", "damaged"}
    assert cli("check", "--shapes", race.shapes).code == 0
    assert outcomes(race({"deep": 50}, "--json"))["long"] == ("tuned", "deep") and serving() == "deep"


def go_the_whole_way(cli, move_to, shapes, store, tmp_path):
    """Tune, export, import on a host that may not compile, and serve each class with its winner."""
    result = cli("tune", "--shapes", shapes, "--json")
    assert result.code == 0, result.out + result.err
    assert not any(row.get("faults") for row in result.json["classes"]), result.out
    records = [tuning_records.TuningRecord(store.read(name)) for name in filter(is_evidence, store.names())]
    for record in records:  # the defaults may have won, which would prove nothing
        record.winner = registry.find(record.op).candidates(record.keys[0])[-1].name
        store.add(tuning_records.seal({**record.fields, "winner": record.winner}, record.revision + 1))
    export = ("export", tmp_path / "tuned.tar", "--shapes", shapes, "--arch", result.json["arch"])
    assert cli("cache", *export).code == 0
    move_to("host", CACHE_LAYERS="")
    assert cli("cache", "import", tmp_path / "tuned.tar").code == 0
    assert len(records) == result.json["tuned"] > 0
    for record in records:
        operator, key = registry.find(record.op), record.keys[0]
        tunable = problems.tunable(record.op, problems.source_of(operator))
        ready = next(iter(tunable.cases(key, ()).values())).make("cuda")
        assert ready.worst(ready.call()).share <= 1
        assert operator.select(0, *(key[name] for name in operator.fields))[0].name == record.winner
    assert jitattn.stats()["misses"] == 0


def test_the_whole_way_with_the_toy(race, cli, move_to, store, tmp_path, monkeypatch):
    monkeypatch.setenv("RACE", "{}")
    go_the_whole_way(cli, move_to, race.shapes, store, tmp_path)


@pytest.mark.gpu
def test_the_whole_way_on_the_gpu(cli, move_to, write, store, tmp_path, monkeypatch):
    """It compiles nothing if the caller's cache has the candidates of examples/every-kernel.yaml."""
    kernels = [
        {"op": "sol_attn", "batch": 1, "tokens": 4096, "heads": 4, "splits": 1, "thresh_type": "diag"},
        {"op": "mla_decode", "batch": 2, "tokens": 1, "heads": 128, "page_size": 64},
        {"op": "mla_sparse_decode", "batch": 2, "tokens": 1, "heads": 64, "topk": 512},
        {"op": "mla_sparse_prefill", "tokens": 256, "heads": 64, "topk": 512},
        {"op": "paged_attention", "batch": 4, "tokens": 4, "heads": 32, "head_dim": 128, "page_size": 16},
    ]
    keys = [jitattn.KernelKey(arch=arch.device_arch(0), **entry) for entry in kernels]
    if all(len((op := registry.find(key.op)).candidates(op.complete(key))) == 1 for key in keys):
        pytest.skip("no operator has a choice of config on this card")
    monkeypatch.setenv("JITATTN_CACHE_LAYERS", os.pathsep.join(filter(None, CALLERS_CACHES)))
    shapes = write("gpu.yaml", json.dumps({"arch": arch.device_arch(0), "kernels": kernels}))
    assert cli("warmup", "--shapes", shapes, "--candidates").code == 0
    go_the_whole_way(cli, move_to, shapes, store, tmp_path)


@pytest.mark.gpu
def test_emulated_kernels_pass_their_trial_and_lose(monkeypatch):
    if arch.device_arch(0) != "sm90":
        pytest.skip("the emulator runs on Hopper")
    monkeypatch.setenv("JITATTN_CACHE_LAYERS", os.pathsep.join(filter(None, CALLERS_CACHES)))
    entry = {"op": "sol_attn", "batch": 1, "tokens": 1024, "heads": 2, "splits": 1, "thresh_type": "diag"}
    (row,) = jitattn.tune({"kernels": [entry]}, kernels_of="sm100")["classes"]
    timed = row["workloads"][0]["microseconds"]
    assert not row["faults"] and "tcgen05" in "".join(timed) and "tcgen05" not in str(row["winner"])
