"""The gateway's process, and the memory of all that serve."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.common import free_ports
from tests.support.server import eventually

from .cases import KEYS

TRITON = "tritonserver"


@contextmanager
def running_gateway(server, folder):
    """Gives its URL and its process."""
    (port,) = free_ports(1)
    keys = folder / "keys"
    keys.write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
    command = [sys.executable, "-c", "from triton_lm.cli.main import main; main()", "gateway"]
    command += [f"--triton={server.target}", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--api-keys={keys}"]
    log = folder / "gateway.log"
    with log.open("w") as file, psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT) as it:

        def is_listening():
            assert it.poll() is None, log.read_text()
            return any(each.status == psutil.CONN_LISTEN for each in it.net_connections())

        try:
            eventually(is_listening)
            yield f"http://127.0.0.1:{port}", it
        finally:
            it.terminate()


def by_name(server, gateway):
    triton = psutil.Process(server.pid)
    processes = {TRITON: triton, "gateway": gateway}
    for stub in sorted(triton.children(), key=psutil.Process.create_time):  # the newest wins
        if model := re.search(r"/([^/]+)/1/model\.py", " ".join(stub.cmdline())):
            processes[f"{model[1]}: stub"] = stub
            for child in stub.children():
                processes[f"{model[1]}: {child.name()}"] = child
    return processes


def megabytes(process):
    """What it has allocated, without mapped files and shared memory."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"^RssAnon:\s*(\d+) kB", status, re.M)[1]) / 1000
