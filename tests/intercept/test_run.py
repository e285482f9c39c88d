"""`jitattn run` caches a program's compiles, and is otherwise as if it were not there."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import support

RUN = (sys.executable, "-m", "jitattn", "run")
MODES = pytest.mark.parametrize("mode", [(), ("--no-report",)], ids=["report", "no report"])


def start(code, *mode):
    """A program that has printed its process id, in a process group of its own."""
    command = [*RUN, *mode, "--", sys.executable, "-u", "-c", f"import os, signal, sys, time\n{code}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, env=support.environment(), text=True, start_new_session=True, **pipes)
    return process, int(process.stdout.readline())


@pytest.mark.compiler
def test_an_unmodified_program_and_its_children(write, tmp_path):
    write(
        "library.py",
        """
        import sys
        import cutlass, cutlass.cute as cute
        compile = cute.compile

        @cute.jit
        def nothing(number: cutlass.Constexpr):
            pass

        def work(number):
            compile(nothing, number)()
        """,
    )
    program = write(
        "program.py",
        """
        import multiprocessing, os, library
        if __name__ == "__main__":
            os.chdir("/")
            for method, number in (("fork", 1), ("spawn", 1), ("fork", 2)):
                child = multiprocessing.get_context(method).Process(target=library.work, args=[number])
                child.start()
                child.join()
            library.work(2)
        """,
    )
    options = ("--cache-dir", "relative", "--record", "recording")
    variables = {"CUTE_DSL_ARCH": "sm_90a", "PYTHONSAFEPATH": None}
    result = support.run(*RUN, *options, sys.executable, program, cwd=tmp_path, **variables)
    assert (result.code, result.out) == (0, ""), result.err
    heading, row = (line.split() for line in result.err.splitlines()[-2:])
    assert (heading[-4:], row[:4]) == (["hits", "misses", "uncached", "seconds"], ["library", "2", "2", "0"])
    assert len(list(tmp_path.glob("relative/v1/cute*/*"))) == len(list(tmp_path.glob("recording/*"))) == 2


@pytest.mark.compiler
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_variable_turns_it_on_in_an_engine(engine, shown):
    code = f"""
        import jitattn.integrations.{engine} as plugin
        plugin.register()
        show(result_of(seven))"""
    assert shown(code, PLAIN=1) == shown(code, PLAIN=1, JITATTN_INTERCEPT=0) == (7, 0, 0)
    assert shown(code, PLAIN=1, JITATTN_INTERCEPT=1) == (7, 0, 1)


@pytest.mark.compiler
def test_jitattn_s_own_kernels_are_stored_once(shapes, store, tmp_path):
    warmup = (sys.executable, "-m", "jitattn", "warmup", "--module", "toys", "--shard", "1/6")
    result = support.run(*RUN, "--report", tmp_path / "report", *warmup, "--shapes", shapes)
    assert result.code == 0, result.err
    assert len(list(store.names())) == 1
    counts = {"hits": 0, "misses": 0, "uncached": 0, "seconds": 0}
    assert json.loads((tmp_path / "report").read_text()) == {"version": 1, **counts, "libraries": {}}


def test_a_program_without_the_dsl_sees_no_change(write, tmp_path):
    code = "import json, sys; print(json.dumps([sys.path, sorted(sys.modules)]))"
    for own in (None, write("own/sitecustomize.py", "import sys; sys.path.append(__file__)")):
        path = os.pathsep.join([str(support.ROOT), *([os.path.dirname(own)] if own else [])])
        plain = support.run(sys.executable, "-c", code, PYTHONPATH=path)
        ours = support.run(*RUN, sys.executable, "-c", code, PYTHONPATH=path)
        assert (ours.err, ours.json[0]) == ("", plain.json[0]) and (not own or own in ours.json[0])
        assert set(ours.json[1]) ^ set(plain.json[1]) <= {"_jitattn_watch", "atexit"}
    assert not (tmp_path / "cache").exists()


def test_another_environment_with_another_dsl_gets_one_line(write, tmp_path):
    write("site/cutlass/__init__.py", "__version__ = '4.1.0'")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    code = "import importlib.util as u; u.find_spec('cutlass'); import cutlass; print(cutlass.__loader__)"
    shell = f'PYTHONPATH="${{PYTHONPATH%%:*}}:site" venv/bin/python -c "{code}"'
    result = support.run(*RUN, "sh", "-c", shell, cwd=tmp_path)
    assert result.code == 0 and "SourceFileLoader" in result.out
    assert result.err.startswith("jitattn does not cache cute.compile: DSL 4.1.0 is untested")
    assert len(result.err.splitlines()) == 1


@MODES
def test_streams_arguments_and_exit_codes(mode, tmp_path):
    reader, writer = os.pipe()
    shell = f'cat; printf "%s|" "$@" >&2; echo extra > /dev/fd/{writer}; yes | head -c 0; exit 3'
    command = [*RUN, *mode, "--", "sh", "-c", shell, "sh", "--record", "", "--", "a b"]
    done = subprocess.run(command, input=b"\xff\0in", capture_output=True, pass_fds=[writer])
    os.close(writer)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"\xff\0in", b"--record||--|a b|")
    with open(reader) as extra:
        assert extra.read() == "extra\n"
    assert support.run(*RUN, *mode, "sh", "-c", "kill -SEGV $$", cwd=tmp_path).code == -signal.SIGSEGV
    absent, folder = support.run(*RUN, *mode, "no-such-program"), support.run(*RUN, *mode, tmp_path)
    assert (absent.code, folder.code) == (127, 126) and "no-such-program" in absent.err


def test_a_script_with_no_first_line_runs_as_from_a_shell(tmp_path):
    script = tmp_path / "train"
    script.write_text('printf "%s|" "$@"; exit 3\n')
    script.chmod(0o755)
    for name, variables in ((script, {}), ("train", {"PATH": f"{tmp_path}:{os.environ['PATH']}"})):
        done = support.run(*RUN, name, "a b", "$HOME", **variables)
        assert (done.code, done.out) == (3, "a b|$HOME|")


def test_each_signal_arrives_once():
    code = """
awaited = {signal.SIGINT, signal.SIGTERM, signal.SIGTSTP, signal.SIGRTMIN}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print(os.getpid())
while info := signal.sigtimedwait(awaited, 30):
    print(info.si_signo)"""
    process, program = start(code)
    with process, ExitStack() as cleanup:
        cleanup.callback(process.kill)
        assert program == process.pid  # so nothing stands between a sender and it
        for send in (os.killpg, os.kill, os.killpg):
            for number in (signal.SIGRTMIN, signal.SIGINT, signal.SIGTERM, signal.SIGTSTP):
                send(process.pid, number)
                assert int(process.stdout.readline()) == number
        process.send_signal(signal.SIGUSR2)
        assert (process.stdout.read(), process.wait()) == ("", -signal.SIGUSR2)


def test_the_program_has_no_other_child_and_its_pipes_close_with_it():
    code = """
try:
    os.waitpid(-1, os.WNOHANG)
    print(1)
except ChildProcessError:
    print(0)
os.close(1)
sys.stdin.read()"""
    process, children = start(code)
    with process:
        assert (children, process.stdout.read(), process.poll()) == (0, "", None)


ADD = "import os, sys; from jitattn.intercept import report; report.add('some', 'hits', 0.25)"


@pytest.mark.parametrize(
    ("shell", "hits", "code"),
    [
        ('"$0" -c "$1" & "$0" -c "$1"; wait; exit 3', 2, 3),
        ('exec "$0" -c "$1; os.killpg(0, 9)"', 1, -9),
        ('exec "$0" -c "$1; os.fork() or sys.exit(); os.wait(); $1"', 2, 0),
    ],
    ids=["a shell", "killed", "forked"],
)
def test_one_report_comes_however_the_program_ends(shell, hits, code, tmp_path):
    command, environment = (
        [*RUN, "sh", "-c", shell, sys.executable, ADD],
        support.environment(TMPDIR=tmp_path),
    )
    done = subprocess.run(command, env=environment, text=True, capture_output=True, start_new_session=True)
    (_, row) = done.stderr.splitlines()
    assert (done.returncode, row.split()[:4]) == (code, ["some", str(hits), "0", "0"])
    assert not list(tmp_path.glob("jitattn-*"))


def test_a_python_program_has_reported_when_it_ends():
    code = f"{ADD}; os.dup2(1, 2)"  # which the detached process does not follow
    result = support.run(*RUN, sys.executable, "-c", code)
    assert (result.out.split()[-5:], result.err) == (["some", "1", "0", "0", "0.2"], "")


def test_a_report_file_counts_every_process_even_of_a_killed_program(tmp_path):
    code = f"""{ADD}
os.chdir("/")
os.fork(), os.fork()
for _ in range(200):
    report.add("other", "misses", 1)
while True:
    try:
        os.wait()
    except ChildProcessError:
        os.kill(os.getpid(), 9)"""
    result = support.run(*RUN, "--report", "report", sys.executable, "-c", code, cwd=tmp_path)
    report = json.loads((tmp_path / "report").read_text())
    assert (result.code, result.err, report["hits"], report["seconds"]) == (-9, "", 1, 800.25)
    assert report["libraries"]["other"] == {"hits": 0, "misses": 800, "uncached": 0, "seconds": 800}


def test_bad_input_starts_nothing(cli, tmp_path, monkeypatch):
    touch = ("touch", tmp_path / "started")
    blocked = Path(os.devnull) / "folder"
    reports = (("--report", blocked), ("--report", os.devnull), ("--report", "x", "--no-report"))
    for options in (("--record", blocked), *reports):
        assert cli("run", *options, *touch).code == 2
    assert cli("run").code == 2
    monkeypatch.setenv("JITATTN_ON_MISS", "eror")
    assert "did you mean 'error'" in cli("run", *touch).err
    assert not (tmp_path / "started").exists()
