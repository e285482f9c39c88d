"""A bounded pool of compile workers. They are reused, as starting one costs more than most compiles."""

import json
import logging
import os
import pickle
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from jitattn.cache_tools.tiers import BuildFailedError
from jitattn.compiler.link import find_linker, find_runtime, require_emulator
from jitattn.core import children, memfd, toolchain
from jitattn.core.artifact import Artifact
from jitattn.core.errors import CompileError, JitAttnError

log = logging.getLogger("jitattn.compiler")

WORKER_BYTES = 1 << 30  # a worker takes 0.3 GB before it compiles anything
IDLE_SECONDS = 30.0  # spans a model's first pass; after that a server wants the memory back
LOG_TAIL = 4000

Failure = tuple[str, str]  # what is to blame, which is `host`, `import` or `kernel`, and the error's text


def default_jobs(root: Path = Path("/")) -> int:
    """As many workers as there are cores and gigabytes free, within a container's limits."""
    bounds = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1]
    cgroup = root / "sys/fs/cgroup"
    with suppress(OSError, ValueError, IndexError):
        available = (root / "proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        bounds.append(int(available) * 1024 // WORKER_BYTES)
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            bounds.append(int((cgroup / limit).read_text()) // WORKER_BYTES)
    with suppress(OSError, ValueError):
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        bounds.append(-(-quota // period))
    return max(1, min(bounds))


def reproduce_command(artifact: Artifact) -> str:
    """A shell command that repeats an artifact's compile in the foreground."""
    variant = artifact.variant
    module = variant.builder.partition(":")[0]
    path = Path(artifact.paths[module])
    root = path.parents[module.count(".") + (path.name == "__init__.py")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))}
    settings = [
        f"{name}={shlex.quote(value)}" for name, value in (variables | artifact.inputs["env"]).items()
    ]
    command = [sys.executable, "-m", "jitattn.compiler.worker", variant.builder, artifact.target]
    return " ".join([*settings, shlex.join([*command, json.dumps(variant.params)])])


class _Worker:
    def __init__(self, artifact: Artifact) -> None:
        self.variables, self.search_path = artifact.inputs.get("env", {}), list(sys.path)
        self.imported: dict[str, str] = {}
        hidden = (*toolchain.CODE_VARIABLES, *toolchain.OVERRIDDEN_VARIABLES, "JITATTN_INTERCEPT")
        # The DSL asks for a user name, which an unknown uid lacks, and makes a folder of that name in TMPDIR.
        # With a hyphen, a script beside the folder cannot import it in place of this package.
        environment = {"USER": "jitattn-worker"}
        environment |= {name: value for name, value in os.environ.items() if name not in hidden}
        environment["CUTE_DSL_ARCH"] = "sm_100a"  # each compile overrides it; unset, the DSL asks the driver
        environment |= {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_DISABLE_FILE_CACHING": "1", **self.variables}
        self.output = open(memfd.create("jitattn-worker-log"), "r+b", buffering=0)  # noqa: SIM115
        reading, writing = os.pipe()
        self.replies, self.started = open(reading, "rb"), False  # noqa: SIM115
        with open(writing, "wb"):
            self.process = subprocess.Popen(
                children.command("jitattn.compiler.worker", "serve", str(os.getpid()), str(writing)),
                stdin=subprocess.PIPE,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[writing],
                env=environment,
                start_new_session=True,  # Ctrl-C goes to the caller alone, which then stops its workers
            )

    def suits(self, artifact: Artifact) -> bool:
        """Whether the worker is alive, and has imported no other version of what the artifact needs."""
        sources = artifact.inputs["sources"]
        return (
            self.process.poll() is None
            and (self.variables, self.search_path) == (artifact.inputs.get("env", {}), sys.path)
            and all(self.imported[name] == sources[name] for name in artifact.paths if name in self.imported)
        )

    def ask(self, artifact: Artifact, earlier: tuple[bytes, ...]) -> tuple[bytes | Failure | None, str]:
        """The reply, which is None if the worker died, and what it printed meanwhile."""
        assert self.process.stdin
        self.imported.update(artifact.inputs["sources"])
        start, reply = self.output.tell() if self.started else 0, None
        with suppress(BrokenPipeError):
            pickle.dump((*artifact.job, *earlier), self.process.stdin)
            self.process.stdin.flush()
        with suppress(EOFError, pickle.UnpicklingError):
            self.started = self.started or pickle.load(self.replies)
            reply = pickle.load(self.replies)
        end = self.output.tell()
        printed = os.pread(self.output.fileno(), LOG_TAIL, max(start, end - LOG_TAIL))
        return reply, printed.decode(errors="replace").strip()

    def kill(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.process.wait()
        for stream in filter(None, (self.process.stdin, self.replies, self.output)):
            with suppress(BrokenPipeError):
                stream.close()


class Pool:
    """Runs at most `jobs` compiles at once, for any number of threads."""

    def __init__(self, jobs: int) -> None:
        self._slots = threading.Semaphore(jobs)
        self._mutex = threading.Lock()
        self._idle: dict[_Worker, threading.Timer] = {}
        self._busy: set[_Worker] = set()
        self._closed = False

    def compile(self, artifact: Artifact, *earlier: bytes) -> tuple[bytes, float]:
        """The payload, and the seconds spent. BuildFailedError blames the kernel, others the host."""
        if artifact.paths:  # a recorded compile has no sources, and is not linked
            find_runtime()
            find_linker()
        if "emulates" in artifact.inputs:
            require_emulator()
        with self._slots:
            started, worker, reply = time.monotonic(), self._take(artifact), None
            try:
                reply, printed = worker.ask(artifact, earlier)
                if reply is None:
                    with suppress(subprocess.TimeoutExpired):
                        worker.process.wait(5)  # for its own exit status
            finally:
                self._give_back(worker, reusable=isinstance(reply, bytes))
        if isinstance(reply, bytes):
            if printed:
                log.info("the compiler's output for %s:\n%s", artifact, printed)
            return reply, time.monotonic() - started
        status = worker.process.returncode
        if not reply and status == -signal.SIGKILL:
            raise CompileError(f"the worker for {artifact} was killed, perhaps for memory: try fewer --jobs")
        if not worker.started:
            raise JitAttnError(f"a compile worker ended as it started, with status {status}:\n{printed}")
        blamed, cause = reply or ("kernel", f"the compiler died with status {status}")
        if blamed == "host":
            raise JitAttnError(cause)
        advice = f"to reproduce: {reproduce_command(artifact)}" if artifact.paths else ""
        lines = filter(None, [f"cannot compile {artifact}", printed, cause.strip(), advice])
        raise (CompileError if blamed == "import" else BuildFailedError)("\n".join(lines))

    def _take(self, artifact: Artifact) -> _Worker:
        with self._mutex:
            if self._closed:
                raise CompileError(f"the compile of {artifact} was cancelled")
            while self._idle:
                worker, timer = self._idle.popitem()
                timer.cancel()
                if worker.suits(artifact):
                    break
                worker.close()
            else:
                try:
                    worker = _Worker(artifact)
                except OSError as error:
                    raise JitAttnError(f"cannot start a compile worker: {error}") from error
            self._busy.add(worker)
            return worker

    def _give_back(self, worker: _Worker, *, reusable: bool) -> None:
        with self._mutex:
            self._busy.remove(worker)
            if reusable and not self._closed:  # a failed trace can leave the DSL in any state
                timer = self._idle[worker] = threading.Timer(IDLE_SECONDS, self._retire, [worker])
                timer.daemon = True
                timer.start()
            else:
                worker.close()

    def _retire(self, worker: _Worker) -> None:
        with self._mutex:
            if timer := self._idle.pop(worker, None):
                timer.cancel()
                worker.close()

    def close(self) -> None:
        """Stop every worker at once. Compiles under way fail."""
        with self._mutex:
            self._closed = True
            for worker in self._busy:
                worker.kill()
            idle = list(self._idle)
        for worker in idle:
            self._retire(worker)
