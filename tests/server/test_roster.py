"""Health when a model's instances come and go, under a Triton that nothing watches."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.server.test_supervision import GATE, append
from tests.support.fragile import health, set_instances
from tests.support.reloading import MODES
from tests.support.server import build, eventually, serving
from tests.support.tiny import ROOT
from triton_lm.api.stamp import Stamp
from triton_lm.cli.build import stamp
from triton_lm.cli.health import is_ready
from triton_lm.cli.main import main
from triton_lm.cli.models import Model
from triton_lm.contracts import GENERATING


def test_health_fails_for_a_dead_instance_and_not_for_one_that_left(
    tiny, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # where the model that loads slowly keeps its signals
    repository = tmp_path / "repository"
    build(repository, tiny, "--eager", "--kv-cache-memory=8MiB")
    # Forwarding models keep the same roster as engines, and load at once.
    forwarders = {name: Model(name, Stamp(name, "tiny"), False) for name in GENERATING}
    stamp([*forwarders.values()], repository)
    config = repository / "native/config.pbtxt"
    original = config.read_text()

    def load(count):
        config.write_text(original)
        set_instances(repository / "native", count)
        server.grpc.load_model("native")
        eventually(lambda: len(server.stubs("native")) == count)

    def errors():
        """Triton deals requests in turn, so these reach every instance."""
        return [health(server, "native") for _ in range(4)]

    def command():
        return main(["health", "--url", server.address.url])

    with serving(repository, *MODES["explicit"], "--exit-timeout-secs=1", forked=True) as server:
        assert command() == 0, capsys.readouterr().err
        for count in (3, 2):  # Triton adds or removes instances, and keeps the others
            load(count)
            assert errors() == [""] * 4
        stamp([forwarders["native"]], repository)
        load(1)  # a full reload
        assert errors() == [""] * 4
        server.grpc.unload_model("vllm")
        eventually(lambda: not server.stubs("vllm"))
        assert command() == 0

        shutil.copytree(ROOT / "examples/ensembles/shout", repository / "shout")
        append(repository / "shout/1/model.py", GATE)
        with ThreadPoolExecutor() as pool:
            pool.submit(server.grpc.load_model, "shout")
            try:
                eventually((tmp_path / "loading").exists)
                assert (is_ready(server.address.url), command()) == (False, 0)
            finally:
                (tmp_path / "go").touch()

        (first,) = server.stubs("native")
        load(2)
        (added,) = set(server.stubs("native")) - {first}
        added.kill()  # which only begins its end: its socket closes with its last thread
        eventually(lambda: added.status() == psutil.STATUS_ZOMBIE and added.num_threads() == 1)
        seen = errors()
        assert all(seen)
        assert any("an instance's process has died" in error for error in seen)
        assert command() == 1
        assert "/models/native/generate" in capsys.readouterr().err
