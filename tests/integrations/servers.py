"""What serve_vllm.py and serve_sglang.py share: a server, the check of its answers, and a command line."""

import argparse
import base64
import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

PATIENCE = 600  # seconds
# Otherwise each engine looks for the host's outer address, and its processes listen there.
LOOPBACK = dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP"], "127.0.0.1")
LOOPBACK |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
FP8 = ["--kv-cache-dtype", "fp8_e4m3"]
# A sparse indexer selects 2,048 tokens, so a prompt is longer than that.
LONG, SIZES = 2300, {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 16}
SIZES |= {"max_position_embeddings": 4096, "initializer_range": 0.04}
START, TRANSFORMERS = time.monotonic(), threading.Lock()  # which is not safe in threads


def say(text):
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


class Server(contextlib.AbstractContextManager):
    def __init__(self, log, command, environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port, self.log = probe.getsockname()[1], log
        self.deadline = time.monotonic() + PATIENCE
        command = [sys.executable, *map(str, command), "--host", "127.0.0.1", "--port", str(self.port)]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, env=LOOPBACK | environment, stdout=file, stderr=file, process_group=0
            )

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait(self):
        while self.process.poll() is None and time.monotonic() < self.deadline:
            with contextlib.suppress(ConnectionError, RuntimeError):
                return self.ask("/health")
            time.sleep(0.3)
        raise RuntimeError(f"the server did not start: see {self.log}")

    def ask(self, path, form=None, **body):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as link:
            content, kind = form or (json.dumps(body) if body else None, "application/json")
            link.request("POST" if content else "GET", path, content, {"Content-Type": kind})
            text = (response := link.getresponse()).read().decode()
        if response.status != 200:
            raise RuntimeError(f"{path} gave {text}: see {self.log}")
        return json.loads(text) if content else text


def save(kind, folder, **changes):
    import engine_models

    # vLLM takes any DeepSeek config with this key for a sparse one.
    indexer = {"index_topk": 2048} if kind == "deepseek_v32" else {}
    return engine_models.save(kind, folder, **SIZES, **indexer, **changes)


def continue_texts(server):
    import engine_models

    answers = [x for prompts in engine_models.prompts(LONG) for x in server.continuations(prompts)]
    return engine_models.logprob_error, answers


def embed(server):
    import engine_models

    answers = []
    for prompts in engine_models.prompts(LONG):
        vectors = [x["embedding"] for x in server.ask("/v1/embeddings", input=prompts)["data"]]
        answers += zip(prompts, vectors, strict=True)
    return engine_models.embedding_error, answers


def image_urls(count):
    import image_models

    for image in image_models.images(count):
        image.save(file := io.BytesIO(), "PNG")
        yield f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def describe_images(server):
    import image_models

    def answer(prompt):
        return server.description(prompt[0], list(image_urls(prompt[1])))

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(answer, image_models.PROMPTS[:-1]))
    return image_models.logprob_error, [*answers, answer(image_models.PROMPTS[-1])]


def transcribe(server):
    import audio_models

    def answer(sound):
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, audio_models.RATE, 0, "NONE", ""))
            writer.writeframes(sound.tobytes())
        return server.transcription(file.getvalue())

    with ThreadPoolExecutor() as pool:
        return audio_models.choice_error, list(pool.map(answer, audio_models.sounds()))


CLIENTS = {"bert": embed, "gemma3": describe_images, "whisper": transcribe}


def check(name, kind, limit, model, server):
    """Compare a server's answers with transformers'. It ends the server."""
    with server:
        server.wait()
        judge, answers = CLIENTS.get(kind, continue_texts)(server)
        again = answers * name.endswith("-invariant")  # now alone, and after a cached prefix
        changed = [len(x[0]) for x in again if server.continuations([x[0]]) != [x]]
    if "jitattn leaves" in server.log.read_text():
        raise RuntimeError(f"some layers were not jitattn's: see {server.log}")
    with TRANSFORMERS:
        error = judge(model, answers)
    passed, note = (
        error < limit and not changed,
        f", other bits alone for prompts of {changed}" * bool(changed),
    )
    say(f"{name}: error {error:.3f}, limit {limit}{note}: {'passed' if passed else 'FAILED'}")
    return passed


def all_pass(case, names, jobs):
    def passes(name):
        try:
            return case(name)
        except Exception as error:
            say(f"{name}: FAILED: {error!r}")
            return False

    pool = ThreadPoolExecutor(jobs)
    try:
        return all(list(pool.map(passes, names)))
    finally:  # after a signal, start no other case
        pool.shutdown(wait=False, cancel_futures=True)


def parser_for(description, cases):
    def case(name):
        if name not in cases:
            raise argparse.ArgumentTypeError(f"{name} is not a case")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", type=case, help=", ".join(cases))
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    parser.add_argument("--jobs", type=int, default=len(cases), help="how many cases run at once")
    return parser


@contextlib.contextmanager
def workplace(logs):
    """Gives a folder for models, one for logs, and a stack that ends the servers, also after SIGTERM."""
    logs = logs or Path(tempfile.mkdtemp(prefix="server-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory() as work, contextlib.ExitStack() as running:
        yield Path(work), logs, running
