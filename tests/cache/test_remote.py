"""The remote tier, against a folder and against web and S3 servers that the tests start on loopback."""

import functools
import http.server
import os
import queue
import socket
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import support
from support import fill_key, values, warnings_in

from jitattn import CacheMissError, CompileManager
from jitattn.cache_tools.entry import DamagedError
from jitattn.cache_tools.store import Store
from jitattn.cli import doctor
from jitattn.runtime import settings

pytestmark = pytest.mark.usefixtures("compiles")


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY") or name.startswith("AWS_")]:
        monkeypatch.delenv(name)


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def web_server(folder, handler=QuietHandler):
    pytest.importorskip("aiohttp")
    handler = functools.partial(handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def s3(monkeypatch):
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    bucket = f"kernels-{uuid.uuid4()}"  # moto's buckets outlive its server
    s3fs.S3FileSystem(endpoint_url=os.environ["AWS_ENDPOINT_URL"]).mkdir(bucket)
    yield f"s3://{bucket}/prod/"
    server.stop()


@pytest.fixture
def folder(tmp_path):
    return f"file://{tmp_path}/remote"


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_push_pull_and_read_through(request, cli, shapes, tmp_path, monkeypatch, compiles, kind):
    cli("warmup", "--shapes", shapes)
    monkeypatch.setenv("JITATTN_REMOTE", request.getfixturevalue(kind))
    assert settings.open_cache().remote.is_absent()
    assert cli("cache", "push", "--shapes", shapes, "--arch", "sm90").out == "3 pushed, 0 already present\n"
    assert cli("cache", "push").out == "3 pushed, 3 already present\n"
    assert not settings.open_cache().remote.is_absent()

    manager = CompileManager(tmp_path / "second", on_miss="error")
    assert values(manager.load(fill_key(10))) == [10] and manager.stats()["hits"]["remote"] == 1
    with pytest.raises(CacheMissError, match=r"params\.value is 10, not 2"):
        manager.load(fill_key(2))

    second = ("--cache-dir", tmp_path / "second")
    assert cli("cache", "pull", *second).out == "5 pulled, 1 already present, 0 failed\n"
    assert cli("check", "--shapes", shapes, *second).code == 0
    assert cli("warmup", "--shapes", shapes, "--cache-dir", tmp_path / "third", "--json").json["cached"] == 6
    assert len(compiles.done) == 6


def test_a_web_server_on_a_cache_folder_is_a_read_only_remote(cli, shapes, store, tmp_path):
    cli("warmup", "--shapes", shapes, "--arch", "sm90")
    with web_server(store.root) as url:
        there = ("--remote", url, "--cache-dir", tmp_path / "second")
        pulled = cli("cache", "pull", "--shapes", shapes, *there)
        assert pulled.code == 1 and pulled.out.count("not on the remote") == 3
        assert cli("check", "--shapes", shapes, "--arch", "sm90", *there[2:]).code == 0
        assert cli("cache", "pull", *there) == (2, "", f"error: {url} cannot be listed: pass --shapes\n")
        assert "is read-only" in cli("cache", "push", *there).err


@pytest.mark.parametrize("state", ["down", "slow"])
def test_a_remote_that_is_down_or_slow_costs_one_wait_and_one_warning(cli, monkeypatch, caplog, state):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("JITATTN_REMOTE_TIMEOUT", "0.5")
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if state == "slow":
            port.listen()
        url = f"http://user:secret@127.0.0.1:{port.getsockname()[1]}"
        manager = CompileManager(remote=url)
        assert [values(manager.load(fill_key(value))) for value in (1, 2)] == [[1], [2]]
    warning, _, second_miss = warnings_in(caplog)
    assert ("no answer within 0.5 s" if state == "slow" else "Cannot connect") in warning
    assert "was not asked" in second_miss and "secret" not in caplog.text


def test_wrong_bytes_are_never_loaded_and_a_push_replaces_them(cli, tmp_path, store, caplog):
    remote = Store(tmp_path / "remote")
    for value in (1, 2):
        CompileManager(remote.root).load(fill_key(value))
    first, second = (Path(remote.path(name)) for name in remote.names())
    swapped = first.read_bytes(), second.read_bytes()
    second.write_bytes(swapped[0])
    first.write_bytes(swapped[1])
    with web_server(remote.root) as url:
        manager = CompileManager(remote=url)
        assert [values(manager.load(fill_key(value))) for value in (1, 2)] == [[1], [2]]
    assert caplog.text.count("going on without it") == 1 and manager.stats()["compiles"] == 2
    assert cli("cache", "push", "--remote", remote.root).out == "2 pushed, 0 already present\n"
    assert cli("cache", "verify", "--cache-dir", remote.root).code == 0


def test_a_remote_that_is_unset_unknown_or_unwritable_fails_a_command(cli, store, shapes):
    store.publish(support.entry(1))
    assert cli("cache", "push") == (2, "", "error: there is no remote: pass --remote or set JITATTN_REMOTE\n")
    for url in ("carrier-pigeon://loft", f"{shapes}/remote"):
        result = cli("cache", "push", "--remote", url)
        assert result.code == 1 and f"the remote {url} failed" in result.err


def test_a_download_stops_at_the_limit_even_if_the_server_ignores_ranges(tmp_path):
    sent = queue.SimpleQueue()

    class Flooding(QuietHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            megabytes = 0
            with suppress(OSError):
                while megabytes < 100:
                    self.wfile.write(bytes(1 << 20))
                    megabytes += 1
            sent.put(megabytes)

    with web_server(tmp_path, Flooding) as url:
        with pytest.raises(CacheMissError, match="is over the limit"):
            CompileManager(remote=url, on_miss="error").load(fill_key(1))
        assert sent.get(timeout=30) < 50  # the limit of 1 MiB, and what sockets buffer


def test_a_web_server_may_answer_forbidden_for_what_it_lacks(tmp_path):
    class Unlistable(QuietHandler):
        def send_error(self, *_):
            super().send_error(403)

    CompileManager(tmp_path / "bucket").load(fill_key(1))
    with web_server(tmp_path / "bucket", Unlistable) as url:
        manager = CompileManager(remote=url, on_miss="error")
        with pytest.raises(CacheMissError, match="answers 403"):
            manager.load(fill_key(2))
        assert values(manager.load(fill_key(1))) == [1]


def test_doctor_fails_a_remote_that_is_mistyped_or_no_cache(tmp_path, monkeypatch):
    class LoginPage(QuietHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>Sign in</html>")

    def verdict(url):
        rows = doctor.examine(settings.open_cache(remote=str(url)))
        return next(f"{row['status']}: {row['detail']}" for row in rows if row["check"] == "remote")

    monkeypatch.setattr(doctor, "_dsl", lambda: "")  # only to save time
    CompileManager(tmp_path / "remote").load(fill_key(1))
    assert verdict(tmp_path / "remote").startswith("ok")
    assert verdict(tmp_path / "typo").startswith(f"failed: {tmp_path}/typo holds no cache")
    with web_server(tmp_path / "remote") as url:
        assert verdict(url).startswith("ok")
    with web_server(tmp_path, LoginPage) as url:
        assert verdict(url).startswith(f"failed: {url}: manifest.json is not a manifest")


@pytest.fixture
def served(tmp_path):
    """A cache folder that holds the kernel of `fill_key(1)`."""
    CompileManager(tmp_path / "served").load(fill_key(1))
    return tmp_path / "served"


def read_through(url):
    return values(CompileManager(remote=url, on_miss="error").load(fill_key(1)))


@pytest.mark.parametrize("fault", [503, 429, "cut short"])
def test_a_passing_fault_is_retried(served, fault, caplog):
    faults = [fault] * 2

    class Flaky(QuietHandler):
        def do_GET(self):
            if not faults:
                super().do_GET()
            elif faults.pop() == "cut short":
                self.send_response(200)
                self.send_header("Content-Length", "100")
                self.end_headers()
            else:
                self.send_error(fault)

    caplog.clear()
    with web_server(served, Flaky) as url:
        assert read_through(url) == [1] and not faults and not warnings_in(caplog)


@pytest.mark.parametrize(("status", "most"), [(503, 3), (401, 1)])
def test_retries_end_with_the_timeout_and_no_message_shows_a_token(served, monkeypatch, caplog, status, most):
    asked = []

    class Failing(QuietHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(status)

    monkeypatch.setenv("JITATTN_REMOTE_TIMEOUT", "0.65")
    with web_server(served, Failing) as url, pytest.raises(CacheMissError) as miss:
        read_through(f"{url}/?token=secret's")
    assert 1 <= len(asked) <= most and "secret" not in caplog.text + str(miss.value)


def test_a_query_string_goes_with_every_request_as_it_was_written(served):
    class Signed(QuietHandler):
        def do_GET(self):
            if self.path.endswith("?sig=a%2Fb%3D&at=1:2"):
                super().do_GET()
            else:
                self.send_error(401)

    with web_server(served, Signed) as url:
        assert read_through(f"{url}/?sig=a%2Fb%3D&at=1:2") == [1]


def test_the_proxy_variables_are_obeyed(served, tmp_path, monkeypatch):
    class Proxy(QuietHandler):
        def translate_path(self, path):
            return super().translate_path(urlsplit(path).path)

    with web_server(tmp_path / "empty") as url, web_server(served, Proxy) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(CacheMissError):
            read_through(url)
        monkeypatch.delenv("no_proxy")
        assert read_through(url) == [1]


def test_an_empty_s3_object_is_damage_that_a_push_repairs(cli, s3, store):
    import s3fs

    store.publish(entry := support.entry(1))
    remote = settings.open_remote(s3)
    for file in ("kernel.so", "manifest.json"):
        assert cli("cache", "push", "--remote", s3).out == "1 pushed, 0 already present\n"
        s3fs.S3FileSystem().pipe_file(f"{s3}v1/{entry.name}/{file}", b"")
        with pytest.raises(DamagedError, match=file):
            remote.read(entry.name)
    assert cli("cache", "push", "--remote", s3).code == 0 and remote.read(entry.name).files == entry.files


def test_s3_obeys_the_proxy_variables_too(s3, tmp_path, monkeypatch):
    asked = []

    class Proxy(QuietHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with web_server(tmp_path, Proxy) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        assert settings.open_remote(s3).read(support.entry(1).name) is None
    assert asked and asked[0].startswith(os.environ["AWS_ENDPOINT_URL"])


def test_check_and_a_dry_run_say_what_is_only_on_the_remote(cli, shapes, store, tmp_path, monkeypatch):
    cli("warmup", "--shapes", shapes, "--arch", "sm90", "--cache-dir", remote := tmp_path / "remote")
    monkeypatch.setenv("JITATTN_REMOTE", str(remote))
    checked = cli("check", "--shapes", shapes)
    assert checked.code == 1 and checked.out.count("`jitattn cache pull` fetches it") == 3
    dry = cli("warmup", "--shapes", shapes, "--dry-run")
    assert dry.out.endswith(f"3 to build, 0 cached, 3 to fetch from {remote}\n")
    assert not os.path.exists(store.root)


def test_pulling_from_an_empty_or_absent_remote_fails(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, cause in [("empty", "has no entries"), ("absent", "no such folder")]:
        result = cli("cache", "pull", "--remote", tmp_path / name)
        assert result.code == 1 and cause in result.err


def test_every_remote_on_the_command_line_is_used(cli, store, tmp_path):
    first, second = (("--remote", tmp_path / name) for name in "ab")
    store.publish(support.entry(1))
    assert cli("cache", "push", *first, *second).out == "2 pushed, 0 already present\n"
    Store(second[1]).publish(support.entry(2))
    pulled = cli("cache", "pull", *first, *second, "--cache-dir", tmp_path / "new")
    assert pulled.out == "2 pulled, 0 already present, 0 failed\n"


@pytest.fixture
def elsewhere(monkeypatch):
    """Gives a loopback URL the name of another host. No other name resolves, so nothing leaves this one."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host not in ("cache.test", "127.0.0.1", "localhost"):
            raise socket.gaierror(socket.EAI_NONAME, f"no such name: {host}")
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", pytest.importorskip("aiohttp").ThreadedResolver)
    return lambda url: url.replace("127.0.0.1", "cache.test")


@pytest.mark.parametrize("way", ["direct", "redirect", "proxy"])
def test_plain_http_beyond_loopback_needs_trusted_keys(cli, served, elsewhere, tmp_path, monkeypatch, way):
    asked = []

    class Counting(QuietHandler):
        def translate_path(self, path):
            asked.append(path)
            return super().translate_path(urlsplit(path).path)

    class Redirecting(QuietHandler):
        def do_GET(self):
            self.send_response(302)
            self.send_header("Location", elsewhere(origin) + self.path)
            self.end_headers()

    private, public = support.key_pair(tmp_path, "ci")
    with web_server(served, Counting) as origin, web_server(tmp_path, Redirecting) as front:
        url = elsewhere(origin) if way == "direct" else front
        if way == "proxy":
            monkeypatch.setenv("http_proxy", elsewhere(origin))
        with pytest.raises(CacheMissError, match="use https, or sign the entries"):
            read_through(url)
        assert not asked
        assert cli("cache", "sign", "--key", private, "--cache-dir", served).code == 0
        monkeypatch.setenv("JITATTN_TRUSTED_KEYS", str(public))
        assert read_through(url) == [1]


def test_a_plain_s3_endpoint_takes_a_push_and_serves_nothing_unsigned(cli, s3, elsewhere, store, monkeypatch):
    monkeypatch.setattr("moto.settings.S3_IGNORE_SUBDOMAIN_BUCKETNAME", True)  # the host is no bucket
    monkeypatch.setenv("AWS_ENDPOINT_URL", elsewhere(os.environ["AWS_ENDPOINT_URL"]))
    store.publish(entry := support.entry(1))
    assert cli("cache", "push", "--remote", s3).out == "1 pushed, 0 already present\n"
    with pytest.raises(OSError, match="unencrypted"):
        settings.open_remote(s3).read(entry.name)


@pytest.mark.parametrize("url", ["ftp://cache.test/kernels", "zip://::http://cache.test/kernels.zip"])
def test_other_unencrypted_protocols_are_refused_before_they_are_opened(url, monkeypatch):
    monkeypatch.setattr("fsspec.core.url_to_fs", None)
    with pytest.raises(OSError, match="unencrypted"):
        settings.open_remote(url).read(support.entry(1).name)


@pytest.mark.parametrize("url", ["s3:/bucket/kernels", "https:/user:secret@cache.test", "gs:bucket"])
def test_a_url_that_lacks_a_slash_is_not_taken_for_a_folder(cli, store, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    store.publish(support.entry(1))
    result = cli("cache", "push", "--remote", url)
    assert result.code == 2 and "two slashes" in result.err and "secret" not in result.err
    assert not list(tmp_path.glob("*:*"))


@pytest.mark.parametrize(
    ("name", "value"), [("DIR", "s3://bucket/kernels"), ("LAYERS", "/kernels:https://user:secret@cache.test")]
)
def test_a_url_is_no_cache_or_layer(cli, shapes, tmp_path, monkeypatch, name, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(f"JITATTN_CACHE_{name}", value)
    result = cli("warmup", "--shapes", shapes)
    assert result.code == 2 and "JITATTN_REMOTE" in result.err and "secret" not in result.err
    assert not list(tmp_path.glob("*:*"))


@pytest.mark.parametrize(
    "password", ["left?right", "left#right", "left/right", "left right", "left@right/right"]
)
@pytest.mark.usefixtures("elsewhere")
def test_no_message_shows_any_part_of_a_password(cli, shapes, tmp_path, monkeypatch, caplog, password):
    class Refusing(QuietHandler):
        def do_GET(self):
            self.send_error(401)

    monkeypatch.setattr("jitattn.cache_tools.remote._refuse_clear_text", lambda *_: None)
    with web_server(tmp_path, Refusing) as url:
        remote = ("--remote", url.replace("://", f"://user:{password}@"))
        results = [cli("cache", *words, *remote) for words in (["pull", "--shapes", shapes], ["push"])]
    printed = "".join(result.out + result.err for result in results) + caplog.text
    assert "http://***" in printed and "left" not in printed and "right" not in printed
