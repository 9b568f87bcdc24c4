"""The processes under test: llama.cpp servers, and `tokenclock up` in front of them."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

T = TypeVar("T")
MODEL = "smol"
PATIENCE_S = 120
# Proxy settings are for other machines.
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get_json(url: str) -> Any:
    with LOOPBACK.open(url, timeout=PATIENCE_S) as response:
        return json.load(response)


@dataclass
class Process:
    child: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for(self, what: str, probe: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + PATIENCE_S
        while (found := probe()) is None:
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"gave up waiting for {what}:\n{self.log()[-3000:]}")
            time.sleep(0.1)
        return found


@contextmanager
def running(command: list[str], stdout: IO[bytes] | int | None) -> Iterator[Process]:
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=stdout, stderr=log) as child,
    ):
        try:
            yield Process(child, Path(log.name))
        finally:
            child.terminate()
            try:
                child.wait(timeout=5)
            except subprocess.TimeoutExpired:
                child.kill()


@dataclass
class Llama:
    process: Process
    url: str
    start: Callable[[], Process]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """The kernel still accepts connections, as it does for a server that hangs."""
        self.process.child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.child.send_signal(signal.SIGCONT)

    @contextmanager
    def killed(self) -> Iterator[None]:
        """Afterwards a new server takes its place, on the same port."""
        self.process.child.kill()
        self.process.child.wait()
        try:
            yield
        finally:
            self.process = self.start()
            self.wait_until_idle()

    def is_busy(self) -> bool:
        return any(slot["is_processing"] for slot in get_json(f"{self.url}/slots"))

    def wait_until_idle(self) -> None:
        def idle() -> bool | None:
            try:
                return None if self.is_busy() else True
            except OSError:
                return None

        self.process.wait_for("an idle llama.cpp", idle)


@contextmanager
def llama(*options: str) -> Iterator[Llama]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "--model", os.environ["REAL_MODEL"], "--alias", MODEL]
    command += f"--host 127.0.0.1 --port {port} --threads 1 --parallel 4 --ctx-size 8192".split()
    command += ["--jinja", "--offline", *options]
    with ExitStack() as processes:

        def start() -> Process:
            return processes.enter_context(running(command, subprocess.DEVNULL))

        server = Llama(start(), f"http://127.0.0.1:{port}", start)
        server.wait_until_idle()
        yield server


@dataclass
class Proxy:
    process: Process
    url: str
    timelines_path: Path

    def timelines(self, count: int) -> list[Any]:
        """Waits for those of at least `count` attempts, and returns all."""

        def enough() -> list[Any] | None:
            whole_lines = self.timelines_path.read_text().split("\n")[:-1]
            return [json.loads(line) for line in whole_lines] if len(whole_lines) >= count else None

        return self.process.wait_for(f"{count} timelines", enough)


@contextmanager
def tokenclock_up(config: dict[str, Any], first_token_s: int, stall_s: int) -> Iterator[Proxy]:
    """Its line for each attempt goes to standard output."""
    with tempfile.TemporaryDirectory() as folder:
        config_path, timelines_path = Path(folder, "config.json"), Path(folder, "timelines.jsonl")
        config_path.write_text(json.dumps(config))
        command = [os.environ["TOKENCLOCK"], "up", "--config", str(config_path)]
        command += ["--log", str(timelines_path)]
        command += f"--listen 0 --first-token {first_token_s}s --stall {stall_s}s".split()
        with running(command, None) as process:
            listening = re.compile(r"Listening on (\S+) ")
            url = process.wait_for("tokenclock up", lambda: listening.search(process.log()))[1]
            yield Proxy(process, url, timelines_path)
