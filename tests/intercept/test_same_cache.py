"""The entries of a `cute.compile` are stored, shared, refused and collected as any others."""

import os
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

pytestmark = pytest.mark.compiler

SEVEN = "show(result_of(seven))"


def test_eight_ranks_compile_once(program, store):
    code = """
        import multiprocessing
        barrier, results = multiprocessing.Barrier(8), multiprocessing.SimpleQueue()
        for _ in range(8):
            if not os.fork():
                try:
                    barrier.wait()
                    results.put(code_of(compile_kernel()))
                finally:
                    os._exit(0)
        for _ in range(8):
            os.wait()
        codes = []
        while not results.empty():
            codes.append(results.get())
        show(codes)"""
    result = program(code)
    codes = result.json["value"]
    assert len(codes) == 8 and len(set(codes)) == 1
    assert result.err.count("(lowering) is not cached") == 1 and result.err.count("is not cached") <= 2
    assert len(list(store.names())) == 2


def test_the_policies_and_an_explained_miss(program, shown, store):
    refused = program(SEVEN, JITATTN_ON_MISS="error")
    assert refused.code == 1 and not list(store.names())
    assert refused.err.splitlines()[-1].startswith(
        "jitattn.core.errors.CacheMissError: cute.compile on sm90: programs.seven (lowering) is not cached"
    )
    assert shown(SEVEN, JITATTN_ON_MISS="fallback") == (7, 0, 1)
    assert shown(SEVEN, JITATTN_ON_MISS="error") == (7, 1, 0)
    other = program("show(result_of(seven, options=FFI + ' --opt-level 1'))")
    assert 'where params.opt-level is "3", not "1"; compiling' in other.err
    assert other.json["stats"]["misses"] == 1 and other.json["stats"]["compile_seconds"] > 0


def test_damage_costs_a_compile(program, shown, store, cli):
    shown(SEVEN)
    for name in list(store.names()):
        Path(store.path(name)).write_bytes(b"torn")
        assert cli("cache", "verify").code == 1
        repaired = program(SEVEN)
        assert (repaired.json["value"], repaired.json["compiles"]) == (7, 1) and "damaged" in repaired.err
    assert cli("cache", "verify").out == "2 ok, 0 failed\n"


def test_a_cache_or_a_recording_that_cannot_be_written_costs_a_compile(program, write):
    blocked = write("file", "") + "/folder"
    result = program(SEVEN, JITATTN_CACHE_DIR=blocked, JITATTN_RECORD_COMPILES=blocked)
    assert (result.json["value"], result.json["compiles"]) == (7, 1)
    assert result.err.count("cannot write to the cache") == result.err.count("cannot record") == 1


def test_a_dependency_that_is_too_old_costs_a_compile(program):
    result = program("import filelock; filelock.FileLock = lambda path: None\n" + SEVEN)
    assert result.json["value"] == 7
    assert result.err.startswith("jitattn does not cache programs.seven: TypeError(")


def test_a_full_disk_costs_a_compile(program, store):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
    result = program(limit + "compile_kernel(); print('served')")
    assert (result.code, result.out) == (0, "served\n") and "cannot write to the cache" in result.err
    assert not list(store.names())


def test_layers_bundles_the_remote_and_signatures(program, shown, store, cli, tmp_path):
    def hits(**variables):
        variables = {"JITATTN_CACHE_DIR": tmp_path / os.urandom(4).hex(), **variables}
        result = program(SEVEN, JITATTN_ON_MISS="error", **variables)
        return result.code == 0 and [tier for tier, count in result.json["stats"]["hits"].items() if count]

    shown(SEVEN)
    key, public = tmp_path / "key.pem", tmp_path / "public.pem"
    secret = Ed25519PrivateKey.generate()
    key.write_bytes(secret.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    public.write_bytes(secret.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    assert hits(JITATTN_CACHE_LAYERS=store.root) == ["layer"]
    assert not hits(JITATTN_CACHE_LAYERS=store.root, JITATTN_TRUSTED_KEYS=public)
    assert cli("cache", "sign", "--key", key).code == 0
    assert cli("cache", "push", "--remote", tmp_path / "remote").code == 0
    assert hits(JITATTN_REMOTE=tmp_path / "remote", JITATTN_TRUSTED_KEYS=public) == ["remote"]
    assert cli("cache", "export", tmp_path / "bundle.tar").code == 0
    assert cli("cache", "import", tmp_path / "bundle.tar", "--cache-dir", tmp_path / "imported").code == 0
    assert hits(JITATTN_CACHE_DIR=tmp_path / "imported") == ["cache"]


def test_a_remote_that_is_down_is_asked_once(program):
    result = program("compile_kernel()\n" + SEVEN, JITATTN_REMOTE="no-such-protocol://kernels")
    assert result.json["value"] == 7
    assert "failed a moment ago, and was not asked" in result.err.splitlines()[-1]


def test_ls_and_gc(shown, store, cli, tmp_path):
    shown(SEVEN, JITATTN_RECORD_COMPILES=tmp_path / "recording")
    shown("compile_kernel(); show(0)")
    rows = cli("cache", "ls", "--json").json["entries"]
    assert {(row["op"], row["arch"], row["state"]) for row in rows} == {("cute.compile", "sm90", "current")}
    assert cli("cache", "gc", "--max-size", "0", "--keep", tmp_path / "recording").code == 0
    kept = [row["variant"] for row in cli("cache", "ls", "--json").json["entries"]]
    assert kept == ["programs.seven (host object)", "programs.seven (lowering)"]


def test_a_use_is_noted_and_the_cap_holds(shown, store):
    shown(SEVEN)
    manifests = [store.path(name, "manifest.json") for name in store.names()]
    for path in [*manifests, os.path.join(store.base, ".trimmed")]:
        os.utime(path, (0, 0))
    shown(SEVEN)
    assert all(os.stat(path).st_mtime > 0 for path in manifests)
    shown("compile_kernel(); show(0)", JITATTN_CACHE_MAX_SIZE="1")
    assert not any(map(os.path.exists, manifests))
