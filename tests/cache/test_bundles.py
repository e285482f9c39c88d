"""Bundles: reproducible on the way out, and refused whole on the way in."""

import gzip
import io
import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import entry

from jitattn.cache_tools import bundle
from jitattn.cache_tools.store import Store

ENTRIES = {item.name: item for item in map(entry, range(3))}


@pytest.fixture
def good(tmp_path):
    bundle.export(str(tmp_path / "good.tar"), ENTRIES, ENTRIES.get)
    return tmp_path / "good.tar"


def test_equal_entries_give_equal_bytes_however_they_were_stored(cli, tmp_path, good):
    for order in (1, -1):
        store = Store(tmp_path / f"cache{order}")
        for item in list(ENTRIES.values())[::order]:
            store.publish(item)
        os.utime(store.path(item.name), (order + 1, order + 1))
        assert cli("cache", "export", tmp_path / "out.tar", "--cache-dir", store.root).code == 0
        assert (tmp_path / "out.tar").read_bytes() == good.read_bytes()


def test_an_export_named_as_gzip_is_the_same_tar_gzipped_reproducibly(tmp_path, good, monkeypatch):
    first, second = tmp_path / "first.tar.gz", tmp_path / "second.tgz"
    bundle.export(str(first), ENTRIES, ENTRIES.get)
    monkeypatch.setattr("time.time", lambda: 1e9)
    bundle.export(str(second), ENTRIES, ENTRIES.get)
    assert gzip.decompress(first.read_bytes()) == good.read_bytes()
    assert first.read_bytes() == second.read_bytes()


def test_an_import_takes_gzip_skips_what_is_there_and_heals_damage(cli, store, good, tmp_path):
    (zipped := tmp_path / "good.tgz").write_bytes(gzip.compress(good.read_bytes()))
    assert cli("cache", "import", zipped, "--json").json == {"imported": 3, "present": 0}
    Path(store.path(entry(0).name)).write_bytes(b"")
    assert cli("cache", "import", good, "--json").json == {"imported": 1, "present": 2}
    assert all(store.read(name).files == item.files for name, item in ENTRIES.items())


def test_an_export_for_a_shapes_file_is_exactly_what_it_needs(cli, compiles, shapes, tmp_path):
    cli("warmup", "--shapes", shapes)
    out = tmp_path / "out.tar"
    assert cli("cache", "export", out, "--shapes", shapes, "--arch", "sm90", "--json").json["exported"] == 3
    before = out.read_bytes()
    lacking = cli("cache", "export", out, "--shapes", shapes, "--arch", "sm100")
    assert lacking.code == 1 and "lacks 3 artifacts" in lacking.err and out.read_bytes() == before


def test_a_damaged_entry_fails_an_export_and_leaves_no_file(cli, store, tmp_path):
    store.publish(entry(0))
    Path(store.path(entry(0).name)).write_bytes(b"")
    result = cli("cache", "export", tmp_path / "out.tar")
    assert (
        result.code == 1 and "does not match its checksum" in result.err and not list(tmp_path.glob("out*"))
    )


def rewritten(path, content=None, **changes):
    """The bundle with its last kernel's header or content changed."""
    out = io.BytesIO()
    with tarfile.open(path) as source, tarfile.open(fileobj=out, mode="w", format=tarfile.GNU_FORMAT) as copy:
        members = source.getmembers()
        for member in members:
            data = source.extractfile(member).read()
            if member is members[-2]:
                data = data if content is None else content
                member.size = len(data)
                for name, value in changes.items():
                    setattr(member, name, value)
            copy.addfile(member, io.BytesIO(data))
    return out.getvalue()


def with_extra(path):
    with tarfile.open(path, "a") as archive:
        archive.addfile(tarfile.TarInfo(f"v1/{entry(9).name}/kernel.so"))
    return path.read_bytes()


def cut_between_entries(path):
    with tarfile.open(path) as archive:
        return path.read_bytes()[: archive.getmembers()[-2].offset] + bytes(1024)


UNSOUND = {
    "parent": (lambda path: rewritten(path, name="../../kernel.so"), "not a file of a cache entry"),
    "parent inside": (
        lambda path: rewritten(path, name=f"v1/../{'0' * 64}/kernel.so"),
        "not a file of a cache",
    ),
    "absolute": (
        lambda path: rewritten(path, name=f"{path.parent}/kernel.so"),
        "not a file of a cache entry",
    ),
    "symlink": (lambda path: rewritten(path, b"", type=tarfile.SYMTYPE, linkname="x"), "not a plain file"),
    "hard link": (lambda path: rewritten(path, b"", type=tarfile.LNKTYPE, linkname="x"), "not a plain file"),
    "checksum": (lambda path: rewritten(path, b"other code"), "does not match its checksum"),
    "big member": (lambda path: gzip.compress(rewritten(path, bytes(65 << 20)), 1), "over the limit"),
    "big header": (
        lambda path: gzip.compress(rewritten(path, name="a" * 200_000)),
        "a header is over the limit",
    ),
    "cut short": (cut_between_entries, "cut short"),
    "extra": (with_extra, "files that its index does not list"),
    "later format": (
        lambda path: path.read_bytes().replace(b'"format": 1', b'"format": 2', 1),
        "of format 1",
    ),
    "text": (lambda path: b"<html>Not found</html>", "not a whole tar file"),
    "empty": (lambda path: b"", "not a whole tar file"),
}


@pytest.mark.parametrize("flaw", UNSOUND)
def test_an_unsound_bundle_is_refused_whole_with_nothing_written(cli, good, tmp_path, flaw):
    spoil, cause = UNSOUND[flaw]
    (bad := tmp_path / "bad.tar").write_bytes(good.read_bytes())
    bad.write_bytes(spoil(bad))
    result = cli("cache", "import", good, bad)
    assert result.code == 2 and f"{bad} is refused" in result.err and cause in result.err
    assert sorted(tmp_path.iterdir()) == [bad, good]


def test_a_bundle_that_expands_past_the_limit_is_refused(cli, good, store, monkeypatch):
    good.write_bytes(gzip.compress(good.read_bytes()))
    monkeypatch.setattr(bundle, "MAX_BYTES", 5000)
    assert "expands past the limit of 5000 bytes" in cli("cache", "import", good).err
    assert not os.path.exists(store.root)


@given(position=st.integers(0, 10_000), junk=st.binary(max_size=3), zipped=st.booleans())
def test_a_mangled_bundle_imports_whole_or_not_at_all(good, tmp_path, position, junk, zipped):
    data = gzip.compress(good.read_bytes(), mtime=0) if zipped else good.read_bytes()
    position %= len(data)
    (bad := tmp_path / "bad.tar").write_bytes(data[:position] + junk + data[position + 1 :])
    store = Store(tmp_path / os.urandom(8).hex())
    try:
        bundle.import_bundles(store, [str(bad)])
    except bundle.BundleError:
        assert not os.path.exists(store.root)
    else:
        assert {name: store.read(name).payload for name in store.names()} == {
            name: item.payload for name, item in ENTRIES.items()
        }


def test_an_export_replaces_neither_a_pipe_nor_a_link(cli, store, good, tmp_path):
    cli("cache", "import", good)
    os.mkfifo(pipe := tmp_path / "pipe")
    assert cli("cache", "export", pipe) == (2, "", f"error: {pipe} is not a regular file\n")
    (link := tmp_path / "link").symlink_to("target.tar")
    assert cli("cache", "export", link).code == 0
    assert pipe.is_fifo() and link.is_symlink() and link.read_bytes() == good.read_bytes()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_two_bundles_joined_into_one_file_are_refused(cli, store, tmp_path, pack):
    bundle.export(str(path := tmp_path / "one.tar"), ENTRIES, ENTRIES.get)
    path.write_bytes(pack(path.read_bytes()) * 2)
    result = cli("cache", "import", path)
    assert result.code == 2 and "more data follows its end" in result.err and not list(store.names())
