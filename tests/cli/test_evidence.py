"""What `tune` has found outlasts imports, collections, damage and other runs. The toy is test_tune.py's."""

import functools
import http.server
import json
import os
import threading
import time

import pytest
from support import warnings_in
from test_tune import (  # noqa: F401
    SHAPES,
    b200,
    doctor,
    faults,
    move_to,
    outcomes,
    race,
    serving,
)
from toys.race import config as toy
from toys.race.config import RACE

import jitattn
from jitattn.cache_tools.entry import FAULTS, Entry, is_evidence
from jitattn.cache_tools.store import Store
from jitattn.core import toolchain

# ruff: noqa: F811 - the fixtures are imported

ALL_WRONG = dict.fromkeys(("plain", "twin", "wide", "deep"), "wrong")


def only(write, tokens):
    return write(f"{tokens}.yaml", f"kernels: [{{op: race, tokens: {tokens}}}]")


def use_dsl(monkeypatch, version):
    monkeypatch.setattr(toolchain, "dsl_version", lambda: version)


@pytest.mark.parametrize("way", ["bundle", "narrow bundle", "pull", "narrow pull", "warmup", "layer"])
def test_a_fault_that_another_host_found_withdraws_the_kernel(b200, cli, move_to, write, tmp_path, way):
    b200.shapes = only(write, 500)
    b200({"novel": 10})
    move_to("second", ON_MISS="compile")
    b200.shapes, second = only(write, 5), tmp_path / "second"
    assert faults(b200({"novel": "wrong late"}, "--json"), "short") == {"novel": "wrong"}
    narrow = ["--shapes", only(write, 500), "--arch", "sm100"] * way.startswith("narrow")
    assert cli("cache", "export", tmp_path / "second.tar", *narrow).code == 0
    move_to("cache")
    assert serving(500) == "novel"
    if way.endswith("bundle"):
        cli("cache", "import", tmp_path / "second.tar")
    elif way.endswith("pull"):
        cli("cache", "pull", "--remote", second, *narrow)
    elif way == "warmup":
        move_to("cache", REMOTE=second)
        jitattn.warmup({**SHAPES, "arch": "sm100"})
    move_to("cache", REMOTE="", CACHE_LAYERS=second if way == "layer" else "")
    assert serving(500) == "plain"


@pytest.fixture
def bucket(store):
    """The URL of the cache behind a web server that answers 403 for what it lacks."""
    pytest.importorskip("aiohttp")

    class Unlistable(http.server.SimpleHTTPRequestHandler):
        def send_error(self, *_):
            super().send_error(403)

    handler = functools.partial(Unlistable, directory=store.root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("dsl", toolchain.DSL_VERSIONS)
def test_an_absent_record_does_not_hide_a_remotes_kernels(race, move_to, bucket, monkeypatch, caplog, dsl):
    jitattn.warmup(SHAPES)
    use_dsl(monkeypatch, dsl)
    move_to("server", REMOTE=bucket)
    assert serving() == "plain" and jitattn.stats()["hits"]["remote"] == 1
    move_to("builder")
    assert jitattn.warmup(SHAPES)["built"] == 0 and not warnings_in(caplog)


@pytest.mark.parametrize("first", ["call", "warmup"])
def test_a_web_servers_faults_come_with_its_records(b200, move_to, bucket, caplog, first):
    b200({"novel long": 10, "novel short": "wrong late"})
    move_to("cold", REMOTE=bucket)
    if first == "warmup":
        jitattn.warmup({**SHAPES, "arch": "sm100"})
        move_to("cold", REMOTE="")
    assert serving(500) == "plain" and "novel does not serve on Toy B200" in warnings_in(caplog)[-1]


def test_a_fault_stands_through_other_sizes_until_redo(b200, write, cli, monkeypatch):
    b200.shapes = only(write, 500)
    b200({"novel": "wrong late"})
    b200.shapes = only(write, 600)  # the race hides at this size
    result = b200({"novel": 10}, "--json")
    assert faults(result, "long") == {"novel": "withdrawn"} and "T=500" in result.json["bug_report"]
    assert serving(600) == "plain" and "1 kernel failed on it" in doctor(cli, monkeypatch)
    assert "on Toy B200: race, long: novel wrong" in cli("cache", "ls").out
    assert b200({"novel": 10}, "--json", "--redo").json["bug_report"] is None
    assert serving(600) == "novel" and doctor(cli, monkeypatch).startswith("ok")


def test_a_redo_clears_only_the_fault_that_it_saw(b200, cli, move_to, tmp_path):
    b200({"novel": "wrong late"})
    move_to("second", ON_MISS="compile")
    b200({"novel": "wrong late"})
    cli("cache", "export", tmp_path / "second.tar")
    move_to("cache")
    b200({"novel": 10}, "--redo")
    assert serving() == "novel"
    cli("cache", "import", tmp_path / "second.tar")
    move_to("cache")
    assert serving() == "plain"


def test_a_fault_is_stored_even_if_its_class_is_not_finished(b200, write):
    b200.shapes = only(write, 500)
    b200({"novel": 10})
    assert outcomes(b200({"novel": "wrong", "newer": "hangs"}, "--json", "--redo", "--budget", 10)) == {
        "long": ("left", None)
    }
    assert serving() == "plain"


@pytest.mark.parametrize("harm", ["gc", "kernel.so", "manifest.json"])
def test_neither_gc_nor_damage_brings_a_withdrawn_kernel_back(b200, cli, move_to, tmp_path, store, harm):
    b200({"novel": 10})
    move_to("own", CACHE_LAYERS=store.root)
    b200({"novel": "wrong late"}, "--redo")
    own = Store(tmp_path / "own")
    for name in own.names():
        if harm == "gc":
            os.utime(own.path(name, "manifest.json"), (time.time() - 40 * 86400,) * 2)
        else:
            os.truncate(own.path(name, harm), 0)
    cli("cache", "gc", "--max-age", "30d", "--max-size", 0)
    cli("cache", "pull", "--remote", store.root, "--shapes", b200.shapes, "--arch", "sm100")
    move_to("own")
    assert serving() == "plain"
    b200({"novel": 10}, "--redo")
    assert serving() == "novel"


@pytest.mark.parametrize("way", ["import", "pull"])
def test_an_old_clearing_does_not_replace_a_damaged_fault(b200, cli, move_to, tmp_path, store, way):
    b200({"novel": "wrong late"})
    b200({"novel": 10}, "--redo")
    cli("cache", "export", tmp_path / "old.tar")
    cli("cache", "import", tmp_path / "old.tar", "--cache-dir", tmp_path / "old")
    b200({"novel": "wrong late"}, "--redo")
    for name in store.names():
        if is_evidence(name):
            os.truncate(store.path(name), 0)
    cli("cache", way, *([tmp_path / "old.tar"] if way == "import" else ["--remote", tmp_path / "old"]))
    move_to("cache")
    assert serving() == "plain"
    b200({"novel": 10}, "--redo")
    assert serving() == "novel" and cli("cache", "verify").code == 0


def test_a_trial_admits_only_the_binary_that_it_ran(b200, move_to, monkeypatch, store, caplog):
    use_dsl(monkeypatch, "4.8.0")
    jitattn.warmup({**SHAPES, "arch": "sm100"}, candidates=True)
    use_dsl(monkeypatch, "4.9.0")  # as a host with no DSL, which runs 4.8.0's binaries
    b200({"novel": 10})
    assert serving() == "novel"
    move_to("other", ON_MISS="compile")
    jitattn.warmup({**SHAPES, "arch": "sm100"})
    move_to("other", CACHE_LAYERS=store.root)
    assert serving() == "plain" and "not admitted" in warnings_in(caplog)[-1]
    b200({"novel": 10})
    assert serving() == "novel"


def test_each_dsl_keeps_its_own_admission(b200, cli, move_to, monkeypatch, tmp_path):
    for version in toolchain.DSL_VERSIONS:
        use_dsl(monkeypatch, version)
        move_to(version)
        b200({"novel": 10})
        cli("cache", "push", "--remote", tmp_path / "shared")
    for version in toolchain.DSL_VERSIONS:
        use_dsl(monkeypatch, version)
        move_to("host", CACHE_LAYERS=tmp_path / "shared")
        assert serving() == "novel"


def test_a_proven_winner_serves_under_the_other_dsl(race, move_to, monkeypatch, store):
    use_dsl(monkeypatch, "4.8.0")
    race({"wide": 10})
    use_dsl(monkeypatch, "4.9.0")
    move_to("other", ON_MISS="compile")
    jitattn.warmup(SHAPES, candidates=True)
    move_to("other", CACHE_LAYERS=store.root)
    assert serving() == "wide" and jitattn.stats()["hits"]["cache"] == 1


def test_nothing_serves_where_every_config_was_wrong(race, move_to, caplog):
    result = race(ALL_WRONG)
    assert result.code == 1 and "no config passed" in result.out
    with pytest.raises(jitattn.JitAttnError, match=r"no config of race may serve .* plain wrong: gap is 2"):
        serving()
    move_to("cache", ON_MISS="fallback")
    assert RACE.load(0, 500, 1) is None and "no config of race" in warnings_in(caplog)[-1]
    assert "no config passed" in race({}).out
    assert race({}, "--redo").code == 0 and serving() == "plain"


def test_a_wrong_default_serves_no_other_class(race, write, move_to, store):
    race.shapes = only(write, 500)
    race({"plain": "wrong", "twin": "wrong", "deep": 50})
    assert [serving(500), serving(5)] == ["deep", "wide"]
    move_to("other")
    jitattn.warmup(SHAPES)
    other = Store(os.environ["JITATTN_CACHE_DIR"])
    for name in filter(is_evidence, store.names()):
        other.add(store.read(name))
    with pytest.raises(jitattn.CacheMissError):  # and not the default, which is cached
        serving()
    assert jitattn.warmup(SHAPES)["built"] == 2 and [serving(500), serving(5)] == ["deep", "wide"]


def test_a_config_that_misuses_a_sound_binary_bars_no_other(race):
    race({"twin": "wrong"})
    assert serving() == "plain"
    race({"plain": "wrong", "twin": 50}, "--redo")
    assert serving() == "twin"


def test_a_default_that_timed_out_on_a_busy_card_is_no_fault(race, store):
    race(dict.fromkeys(ALL_WRONG, "raises"))
    assert serving() == "plain" and not list(store.names(FAULTS))


def test_the_automatic_trim_keeps_records(race, move_to, store):
    race({"wide": 10})
    move_to("cache", CACHE_MAX_SIZE=1, ON_MISS="compile")
    assert RACE.load(1, 500, 1) and len(list(store.names())) == 3
    assert serving() == "wide"


@pytest.mark.parametrize("way", ["push", "import"])
def test_an_unsigned_record_does_not_replace_a_signed_one(race, cli, move_to, tmp_path, write, way):
    ed25519 = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.ed25519")
    from cryptography.hazmat.primitives import serialization as pem

    key, shared = ed25519.Ed25519PrivateKey.generate(), tmp_path / "shared"
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)

    def send(*, signed):
        move_to("cache", CACHE_LAYERS="", TRUSTED_KEYS="")
        if signed:
            cli("cache", "sign", "--key", write("key.pem", private.decode()))
        if way == "push":
            result = cli("cache", "push", "--remote", shared)
        else:
            cli("cache", "export", tmp_path / "all.tar")
            result = cli("cache", "import", tmp_path / "all.tar", "--cache-dir", shared)
        move_to("server", CACHE_LAYERS=shared, TRUSTED_KEYS=write("key.pub", public.decode()))
        return result.code != 0 and "signed" in result.err, serving()

    race({"wide": 10})
    assert send(signed=True) == (False, "wide")
    move_to("cache", CACHE_LAYERS="")
    race({"deep": 10}, "--redo")
    assert [send(signed=False), send(signed=True)] == [(True, "wide"), (False, "deep")]


@pytest.mark.parametrize("change", ["recipe", "winner"])
def test_a_rollback_finds_its_own_record(race, cli, move_to, monkeypatch, change):
    race({"wide": 10})
    with monkeypatch.context() as later:
        if change == "recipe":
            later.setattr(toolchain, "RECIPE", toolchain.RECIPE + 1)
        else:
            later.setattr(toy, "CONFIGS", [*toy.CONFIGS[:2], toy.Config("wide", "sm80", 7)])
        assert race({"twin" if change == "recipe" else "wide": 10}, "--json").json["tuned"] == 2
    move_to("cache")
    assert serving() == "wide" and doctor(cli, monkeypatch).startswith("ok")


def as_version_1(store):
    """Rewrite the records as the first format had them, with their faults inside and nowhere else."""
    for name in list(filter(is_evidence, store.names())):
        entry = store.read(name)
        store.discard(os.path.dirname(store.path(name)))
        if not name.startswith(FAULTS):
            fields = {**json.loads(entry.payload), "version": 1}
            del fields["kernels"], fields["dsl"]
            inputs = {**entry.manifest["inputs"], "params": {x: fields[x] for x in ("card", "class")}}
            store.add(Entry.seal(inputs, entry.manifest["labels"], json.dumps(fields).encode()))


def test_a_record_of_version_1_keeps_its_winner_and_its_faults(b200, move_to, store):
    b200({"novel long": 10, "newer long": 5, "newer short": "wrong late"})
    as_version_1(store)
    before = {name: store.read(name).files for name in store.names()}
    move_to("cache")
    assert serving() == "plain"
    assert outcomes(b200({"novel": 10, "newer": 5}, "--json")) == {
        "long": ("tuned", "novel"),
        "short": ("present", None),
    }
    b200({"newer": 5}, "--redo")
    assert serving() == "newer"
    assert before.items() <= {name: store.read(name).files for name in store.names()}.items()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("script", [{"wide": 10}, {"wide": "wrong"}, {"wide": 10, "plain": "raises"}])
def test_a_record_that_names_a_config_which_is_gone_is_harmless(
    race, cli, move_to, monkeypatch, store, script, version
):
    race(script)
    if version == 1:
        as_version_1(store)
    monkeypatch.setattr(toy, "CONFIGS", toy.CONFIGS[:1])
    move_to("cache")
    assert serving() == "plain" and "damaged" not in cli("cache", "ls").out
    assert cli("check", "--shapes", race.shapes).code == cli("cache", "verify").code == 0
