"""Under JITATTN_TRUSTED_KEYS, nothing unsigned comes from a layer, a bundle or the remote."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import support
from support import fill_key, values

from jitattn import CacheMissError, CompileManager
from jitattn.cache_tools.entry import SIGNATURES, Entry
from jitattn.cache_tools.store import Store

pytest.importorskip("cryptography")


@pytest.fixture
def source(tmp_path, compiles, monkeypatch):
    """A cache with one unsigned kernel, in a world where ours.pub is trusted and theirs.pub is not."""
    monkeypatch.chdir(tmp_path)
    for name in ("ours", "theirs"):
        support.key_pair(tmp_path, name)
    CompileManager("source").load(fill_key(1))
    monkeypatch.setenv("JITATTN_TRUSTED_KEYS", "ours.pub")
    return Store("source")


def sign(cli, key):
    return cli("cache", "sign", "--key", f"{key}.pem", "--cache-dir", "source")


def forge(cli, source):
    """Other code under the same name, with sound checksums and the genuine signature."""
    sign(cli, "ours")
    genuine = source.read(next(source.names()))
    forged = Entry.seal(genuine.manifest["inputs"], genuine.manifest["labels"], genuine.payload + b"\0")
    shutil.rmtree(source.root)
    source.publish(forged.with_signatures(genuine.signatures))


UNTRUSTED = {
    "unsigned": lambda cli, source: None,
    "another key": lambda cli, source: sign(cli, "theirs"),
    "forged": forge,
    "garbage": lambda cli, source: Path(source.path(next(source.names()), SIGNATURES)).write_bytes(
        b"\xff zz 00"
    ),
}


@pytest.mark.parametrize("state", UNTRUSTED)
def test_nothing_untrusted_comes_in_by_any_way(cli, source, store, state):
    UNTRUSTED[state](cli, source)
    for way in ({"layers": ["source"]}, {"remote": "source"}):
        with pytest.raises(CacheMissError, match="is not signed by a trusted key"):
            CompileManager(on_miss="error", **way).load(fill_key(1))
    cli("cache", "export", "bundle.tar", "--cache-dir", "source")
    imported, pulled = cli("cache", "import", "bundle.tar"), cli("cache", "pull", "--remote", "source")
    assert (imported.code, pulled.code) == (2, 1) and "not signed by a trusted key" in imported.err
    assert cli("cache", "verify", "--signed", "--cache-dir", "source").code == 1
    assert not os.path.exists(store.root)


def test_a_signature_travels_by_every_way(cli, source):
    cli("cache", "push", "--remote", "remote", "--cache-dir", "source")
    assert [sign(cli, key).out[:8] for key in ("theirs", "ours", "ours")] == [
        "1 signed",
        "1 signed",
        "0 signed",
    ]
    assert len(source.read(next(source.names())).signatures) == 2
    assert cli("cache", "push", "--remote", "remote", "--cache-dir", "source", "--json").json["pushed"] == 1
    cli("cache", "export", "bundle.tar", "--cache-dir", "source")
    assert cli("cache", "import", "bundle.tar", "--cache-dir", "imported").code == 0
    assert cli("cache", "verify", "--signed", "--cache-dir", "imported").code == 0
    for way in ({"layers": ["imported"]}, {"remote": "remote"}):
        assert values(CompileManager(on_miss="error", **way).load(fill_key(1))) == [1]


def test_a_hosts_own_builds_need_no_signature(source, compiles):
    for _ in range(2):
        assert values(CompileManager(layers=["source"]).load(fill_key(1))) == [1]
    assert len(compiles.done) == 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("ours.pub:absent.pub", "cannot read the key file absent.pub"),
        ("ours.pem", "must hold Ed25519 public keys"),
    ],
)
def test_unusable_keys_are_an_error_and_never_mean_no_checking(source, monkeypatch, keys, cause):
    monkeypatch.setenv("JITATTN_TRUSTED_KEYS", keys)
    with pytest.raises(ValueError, match=cause):
        CompileManager()


def test_the_missing_extra_is_named(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(ValueError, match="pip install cryptography"):
        CompileManager()


def test_a_push_replaces_an_entry_that_only_borrows_the_signature(cli, source):
    sign(cli, "ours")
    genuine = source.read(next(source.names()))
    # What a push leaves if it is cut short over another host's build: our signature, and their manifest.
    theirs = Entry.seal(genuine.manifest["inputs"], {"op": "another", "arch": "sm90"}, genuine.payload)
    Store("remote").publish(theirs.with_signatures(genuine.signatures))
    assert cli("cache", "push", "--remote", "remote", "--cache-dir", "source", "--json").json["pushed"] == 1
    assert values(CompileManager(on_miss="error", remote="remote").load(fill_key(1))) == [1]


def test_signing_never_vouches_for_what_came_unchecked_from_the_remote(
    cli, source, store, shapes, monkeypatch
):
    monkeypatch.delenv("JITATTN_TRUSTED_KEYS")
    monkeypatch.setenv("JITATTN_REMOTE", "source")
    assert cli("warmup", "--shapes", shapes, "--json").json["cached"] == 1
    refused = cli("cache", "sign", "--key", "ours.pem")
    assert refused.code == 2 and "JITATTN_TRUSTED_KEYS" in refused.err
    assert not any(store.read(name).signatures for name in store.names())

    shutil.rmtree(store.root)
    monkeypatch.setenv("JITATTN_TRUSTED_KEYS", "ours.pub")
    assert cli("warmup", "--shapes", shapes, "--json").json["built"] == 6
    assert cli("cache", "sign", "--key", "ours.pem", "--json").json["signed"] == 6


def test_every_key_signs_and_a_key_file_is_used_whole_or_refused(cli, source):
    Path("torn.pem").write_bytes(Path("ours.pem").read_bytes() + Path("theirs.pem").read_bytes()[:50])
    assert sign(cli, "torn").code == 2
    assert cli("cache", "sign", "--key", "theirs.pem", "--key", "ours.pem", "--cache-dir", "source").code == 0
    assert len(source.read(next(source.names())).signatures) == 2
