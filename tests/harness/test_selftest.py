"""The selftest, with the CPU in the place of the GPU."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import support
import torch
from toys.race.config import RACE

import jitattn
from jitattn.core import arch
from jitattn.harness import child, problems
from jitattn.harness.problem import Measure, Problem
from jitattn.harness.selftest import runner
from jitattn.runtime import driver, registry


def _gives(error):
    yield Measure("small", 0.1, 1)
    yield Measure("gap", error, 0.5)


def _raises():
    raise RuntimeError("an illegal memory access")


def _crashes():
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def _hangs():
    Path(os.environ["PID_FILE"]).write_text(str(os.getpid()))
    time.sleep(600)


def _sees_settings():
    yield Measure("fallback", os.environ["JITATTN_ON_MISS"] != "compile", 0)
    yield Measure("native kernels", arch.device_arch(0) != "sm120", 0)


def _races(tokens):
    """Under the toy's unproven configs, each of which does as EMULATED says."""
    arch._card = lambda index: "sm90"
    name = RACE.config_of(0, tokens, 1).name if tokens else "plain"
    conduct = json.loads(os.environ["EMULATED"]).get(f"{name} {os.environ.get('JITATTN_EMULATOR_MODE')}")
    if conduct == "traps":
        print("tcgen05.cu:1: emulator: Assertion `too soon` failed.", flush=True)
        raise RuntimeError("device-side assert triggered")
    if conduct:
        raise getattr(jitattn, conduct)("no kernel")
    yield Measure("gap", 0, 1)


FINE = partial(_gives, 0.25)
TOYS = {
    "faulty": {"fine": FINE, "off": partial(_gives, 0.6), "nan": partial(_gives, math.nan), "bad": _raises},
    "crashing": {"before": FINE, "during": _crashes, "after": FINE},
    "hanging": {"before": FINE, "during": _hangs, "after": FINE},
    "race": {"own": partial(_races, 5), "other": partial(_races, 0)},
    "watchful": {"settings": _sees_settings},
}
STORES = problems.module_of("store_kv_cache").selftest()["store_kv_cache"]


def selftest():
    def sizes(case):
        return SimpleNamespace(make=lambda device: Problem(partial(case), iter))

    return {op: {name: sizes(case) for name, case in cases.items()} for op, cases in TOYS.items()}


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(driver, "probe", lambda: {"cuda": 13000, "capabilities": [[9, 0]]})
    monkeypatch.setattr(runner, "DEVICE", "cpu")
    monkeypatch.setattr(
        problems, "OPERATORS", problems.OPERATORS | dict.fromkeys((*TOYS, "absent"), __name__)
    )


def test_a_sound_run_exits_0(cli, on_cpu, monkeypatch):
    monkeypatch.setenv("JITATTN_ON_MISS", "fallback")
    result = cli("selftest", "store_kv_cache", "watchful", "--kernels-of", "sm120", "--json")
    assert (result.code, result.json["passed"], result.json["failed"]) == (
        0,
        len(STORES) + 1,
        0,
    )
    assert result.json["host"]["torch"] == torch.__version__
    assert "CUDA 13.0" in result.json["host"]["driver"]


def test_a_wrong_result_or_a_crash_spoils_nothing_else(cli, on_cpu):
    result = cli("selftest", "crashing", "faulty", "absent", "--jobs", 3)
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.code == 1
    assert lines[lines.index("operator case worst measure error limit status") + 1 :][:-2] == [
        "crashing before gap 0.25 0.5 ok",
        "crashing during crashed",
        "crashing after not run",
        "faulty fine gap 0.25 0.5 ok",
        "faulty off gap 0.6 0.5 wrong",
        "faulty nan gap not finite 0.5 wrong",
        "faulty bad raised",
        "absent start crashed",
        "",
        "crashing, during: SIGKILL: last words",
        "faulty, bad: RuntimeError: an illegal memory access",
    ]
    assert lines[-2].startswith("absent, start: exit code 1: KeyError")
    assert lines[-1] == "2 passed, 6 failed"


def test_a_hang_is_stopped(cli, on_cpu, tmp_path, monkeypatch):
    """The clock jumps when the case hangs, so that a slow import of torch cannot use up the time."""
    pid_file = tmp_path / "pid"
    monkeypatch.setenv("PID_FILE", str(pid_file))
    clock = SimpleNamespace(monotonic=lambda: 1000 * bool(pid_file.exists() and pid_file.read_text()))
    monkeypatch.setattr(child, "time", clock)
    result = cli("selftest", "hanging", "--json")
    assert result.code == 1
    assert [row["status"] for row in result.json["cases"]] == ["ok", "timed out", "not run"]
    assert not support.is_running(int(pid_file.read_text()))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_selftest_that_is_ended_leaves_no_process_on_the_card(ending, tmp_path):
    code = f"""if True:
        import signal, sys
        sys.path.append({str(Path(__file__).parent)!r})
        from jitattn import cli
        from jitattn.harness import problems
        from jitattn.harness.selftest import runner
        from jitattn.runtime import driver
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runner.DEVICE, problems.OPERATORS["hanging"] = "cpu", {__name__!r}
        driver.probe = lambda: dict(cuda=13000, capabilities=[[9, 0]])
        cli.main(["selftest", "hanging", "--kernels-of", "sm90"])"""
    pid_file = tmp_path / "pid"
    with subprocess.Popen(
        [sys.executable, "-c", code], env=support.environment(PID_FILE=str(pid_file))
    ) as process:
        try:
            support.wait_until(lambda: pid_file.exists() and pid_file.read_text(), timeout=120)
            process.send_signal(ending)
            process.wait(30)
        finally:
            process.kill()
    support.wait_until(lambda: not support.is_running(int(pid_file.read_text())))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["sol_atn"], 2, "did you mean 'sol_attn'"),
        (["--kernels-of", "sm70"], 2, "unsupported architecture"),
        (["--timeout", "0"], 2, "--timeout must"),
        ([], 1, "needs a CUDA GPU"),
    ],
)
def test_what_cannot_run_says_why(cli, monkeypatch, arguments, code, message):
    monkeypatch.setattr(driver, "probe", lambda: {"cuda": None, "capabilities": []})
    result = cli("selftest", *arguments)
    assert result.code == code and message in result.err


def test_all_configs_runs_each_case_under_each_candidate(cli, on_cpu):
    result = cli("selftest", "store_kv_cache", "--kernels-of", "sm120", "--all-configs", "--json")
    configs = registry.find("store_kv_cache").config_names("sm120")
    expected = [f"{case} [{config}]" for config in configs for case in STORES]
    assert result.code == 0 and [row["case"] for row in result.json["cases"]] == expected


def test_emulated_configs_run_in_both_modes_and_need_not_be_at_hand(cli, on_cpu, monkeypatch):
    monkeypatch.setattr(runner, "registry", SimpleNamespace(built_in=lambda: ["race"], find=registry.find))
    monkeypatch.setenv("EMULATED", json.dumps({"novel 2": "traps", "newer 0": "JitAttnError"}))
    result = cli("selftest", "race", "--kernels-of", "sm100", "--json")
    assert [(row["case"], row["status"], row.get("detail")) for row in result.json["cases"]] == [
        ("own", "ok", None),
        ("other", "ok", None),
        ("own [novel, emulated in mode 0]", "ok", None),
        ("own [novel, emulated in mode 2]", "raised", "Assertion `too soon` failed"),
        ("own [newer, emulated in mode 0]", "skipped", "no kernel"),
        ("own [newer, emulated in mode 2]", "ok", None),
    ]
    assert [result.json[count] for count in ("passed", "failed", "skipped")] == [4, 1, 1]
