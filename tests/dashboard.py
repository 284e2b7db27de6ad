"""Runs each query of the Grafana dashboard on a real Prometheus that scrapes a served model.

It needs the program `prometheus`, so it is no part of the test suite.
"""

import json
import math
import shutil
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

from benchmarks.common import free_ports
from tests.support.server import build, post, serving
from tests.support.tiny import ROOT, save_tiny

COMPOSE = ROOT / "deploy/compose"
TRAFFIC_SECONDS = 25  # several scrapes


def queries():
    panels = json.loads((COMPOSE / "dashboard.json").read_text("utf-8"))["panels"]
    return [(panel["title"], each["expr"]) for panel in panels for each in panel["targets"]]


def check(server, folder):
    (port,), config = free_ports(1), folder / "prometheus.yaml"
    target = server.address.target(server.address.metrics_port)
    config.write_text((COMPOSE / config.name).read_text().replace("triton-lm:8002", target))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", "--log.level=warn"]
    with subprocess.Popen(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]) as it:
        try:
            end = time.monotonic() + TRAFFIC_SECONDS
            while time.monotonic() < end:  # a prompt that repeats gets drafts and prefix hits
                server.generate("tiny", input_ids=[7] * 40, max_tokens=20, logit_bias='{"7": 99}')
            for title, query in queries():
                asked = urlencode({"query": query.replace("$__rate_interval", "20s")})
                status, reply = post(f"http://127.0.0.1:{port}/api/v1/query?{asked}", None)
                assert status == 200, reply
                values = [float(each["value"][1]) for each in reply["data"]["result"]]
                assert values, f"{query} finds no series"
                assert all(map(math.isfinite, values)), f"{query} gives {values}"
                print(f"{title}: {max(values):.3g}")
        finally:
            it.terminate()


def main():
    if not shutil.which("prometheus"):
        raise SystemExit("dashboard-check needs the program prometheus")
    with TemporaryDirectory() as scratch:
        build(repository := Path(scratch, "repository"), save_tiny(Path(scratch, "tiny")))
        with serving(repository) as server:
            check(server, Path(scratch))


if __name__ == "__main__":
    main()
