"""Version 1 of each stored format, spelled out. Every later release must still open these bytes."""

import hashlib
import io
import json
import tarfile

import pytest
from toys.race.config import RACE

from jitattn.cache_tools.signing import TrustedKeys
from jitattn.core.artifact import Artifact
from jitattn.runtime import evidence, manager

NAME = "toys.fill.build/96a6d255aff00f33669e305ede69c9ffd0e4f7662ea93a3d0995be9c99b27240"
FILES = {
    "kernel.so": "not really a library\n",
    "signatures": "4e4750ff615131b64590da8d550c82b1cb8c64431578c248e3941e3ade29660d"
    "5be52848ac143711c3ef7b0411a492915fddd58f2284a2b4ff8e836acf8b6705\n",
    "manifest.json": """\
{
 "checksum": "1de5b05cfc107eee049df1b4406a257e60f7476433e3452cfc70111d6e0a7ecb",
 "format": 1,
 "inputs": {
  "builder": "toys.fill:build",
  "cuda": 13,
  "dsl": "4.9.0",
  "env": {},
  "format": 1,
  "host": "x86_64",
  "options": "--enable-tvm-ffi",
  "params": {
   "value": 1
  },
  "recipe": 1,
  "sources": {
   "toys.fill": "0000000000000000000000000000000000000000000000000000000000000000"
  },
  "target": "sm_90a"
 },
 "labels": {
  "arch": "sm90",
  "op": "fill"
 },
 "sha256": "56a4c769086bfba18ebd6ba0b8653aa7332a2acf0e32f63e457ac76c35e294e4"
}
""",
}
PUBLIC_KEY = """\
-----BEGIN PUBLIC KEY-----
MCowBQYDK2VwAyEAb6rze97yc+iego90KkLoSfwKWGGJK6eg7M9Bp/tXx3w=
-----END PUBLIC KEY-----
"""
LOG = '{"version": 1, "op": "toy", "arch": "sm90", "fields": {"batch": 2, "tokens": 300}, "bucket": 1}\n'
RECORD_NAME = "jitattn.tuned.race.sm90/6ff683c9dbb0156504abc3c085a12d2585c453aa0192d0e94706764d8caf782f"
RECORD_FILES = {
    "kernel.so": """\
{"version": 1, "card": "Toy H100", "op": "race", "arch": "sm90", "class": "long",
 "winner": "twin", "default_microseconds": 100.0, "microseconds": 80.0, "noise": 0.02,
 "keys": [{"tokens": 500, "splits": 1}],
 "configs": {
  "plain": {"status": "ok", "family": "sm80", "settings": ["Config(name='plain', family='sm80', value=1)"],
   "digests": ["96a6d255aff00f33669e305ede69c9ffd0e4f7662ea93a3d0995be9c99b27240"]},
  "twin": {"status": "ok", "family": "sm80", "settings": ["Config(name='twin', family='sm80', value=1)"],
   "digests": ["96a6d255aff00f33669e305ede69c9ffd0e4f7662ea93a3d0995be9c99b27240"]}},
 "workloads": [{"case": "T=500", "default": "plain", "microseconds": {"plain": 100.0, "twin": 80.0}}]}
""",
    "manifest.json": """\
{
 "checksum": "9978dd225da7d9c2df4b66aca86e153e4c65593db4dc7db7a30ebcd015c4045f",
 "format": 1,
 "inputs": {
  "builder": "jitattn.tuned.race:sm90",
  "format": 1,
  "params": {
   "card": "Toy H100",
   "class": "long"
  }
 },
 "labels": {
  "revision": "1700000000000000000"
 },
 "sha256": "4342cc50c29ca5d6bde5a29136890b788d53aaae559c5e6bb4c830c16e89aa27"
}
""",
}


def write_cache(write):
    for file, text in FILES.items():
        write(f"cache/v1/{NAME}/{file}", text)


def test_a_cache_folder_is_listed_verified_and_exported_as_ever(cli, write, tmp_path):
    write_cache(write)
    (row,) = cli("cache", "ls", "--json").json["entries"]
    assert (row["op"], row["variant"], row["state"]) == ("fill", "toys.fill:build(value=1)", "stale")
    assert cli("cache", "verify").out == "1 ok, 0 failed\n"
    cli("cache", "export", tmp_path / "out.tar")
    exported = hashlib.sha256((tmp_path / "out.tar").read_bytes()).hexdigest()
    assert exported == "dd31708ec98b8ce5e306db29a1729e74794c4635a7c6b794bc62fc994602d51d"


def test_a_signature_is_accepted(write, store):
    pytest.importorskip("cryptography")
    write_cache(write)
    assert TrustedKeys([write("key.pub", PUBLIC_KEY)]).accepts(store.read(NAME))


def test_a_bundle_is_imported(cli, store, tmp_path):
    index = {"bundle.json": json.dumps({"format": 1, "entries": [NAME]})}
    with tarfile.open(tmp_path / "old.tar", "w") as archive:
        for name, text in (index | {f"v1/{NAME}/{file}": text for file, text in FILES.items()}).items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    assert cli("cache", "import", tmp_path / "old.tar").code == 0
    assert store.read(NAME).files == {file: text.encode() for file, text in FILES.items()}


def test_a_log_is_read_even_if_its_operator_has_gained_fields(cli, write):
    (entry,) = cli("shapes", write("old.jsonl", LOG), "--json").json["kernels"]
    assert entry == {"op": "toy", "batch": 2, "tokens": 300, "dtype": "bf16", "causal": False}


def test_a_tuning_record_is_listed_and_followed_while_its_kernel_is_current(cli, write, gpus, monkeypatch):
    for file, text in RECORD_FILES.items():
        write(f"cache/v1/{RECORD_NAME}/{file}", text)
    (row,) = cli("cache", "ls", "--json").json["entries"]
    assert (row["op"], row["variant"], row["state"]) == ("race", "tuned on Toy H100, long: twin", "stale")
    assert RACE.config_of(0, 500, 1).name == "plain"

    class AsItWas(Artifact):
        names = (NAME,)

        def __init__(self, key, variant):
            pass

    monkeypatch.setattr(evidence, "Artifact", AsItWas)
    manager.reset()
    assert RACE.config_of(0, 500, 1).name == "twin"
