"""Ulysses context parallelism, in two real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("diffusers")

from ranks import RANKS, ULYSSES
from video_models import LAYERS


# One test, because each worker of xdist would run a shared fixture again.
def test_each_rank_runs_sol_attn_on_its_heads_and_gets_the_result_of_one_rank(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    script = Path(__file__).with_name("ranks.py")
    done = subprocess.run([sys.executable, script, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(RANKS)]

    for name in ULYSSES:
        findings = [rank[name] for rank in ranks]
        for found in findings:
            assert max(found["errors"]) < found["effect"] / 20, name
            assert found["calls"] == {"dense_steps": LAYERS, "dense_layers": 1, "sparse": LAYERS - 1}, name
        _, tokens, heads, _ = findings[0]["shapes"][0]
        parts = [found["shapes"][1] for found in findings]
        assert [part[1] for part in parts] == [tokens] * RANKS, name
        assert sum(part[2] for part in parts) == heads, name
    for rank in ranks:
        for found in rank["calibrated"]:
            alone, together = found["choices"]
            assert alone == together and any(len(set(layer["tau"])) > 1 for layer in alone[1:])
            assert found["error"] < found["effect"] / 20
        assert rank["gradient"] == {"gradient": LAYERS}
        assert rank["joint"] == rank["ring"] == {"context_parallel": LAYERS}
        assert rank["ring error"] < 0.01
    assert "Ring attention gives a rank one part of the keys" in done.stderr
