"""Notices that a model's process, which Triton calls a stub, or its engine's has died.

Before release 26.01, Triton leaves a dead stub as a zombie, and from then on it reaps it. Either
way its index still lists the model as loaded, which it does not do for a model that it unloads.
So a death shows as fewer live stubs than the loaded Python models have instances.
"""

from contextlib import suppress
from urllib.parse import quote

import psutil

from ..api.errors import SetupError
from ..processes import ENGINE_PROCESS
from .health import call, is_changing

_STUB = "triton_python_backend_stub"


class StubWatch:
    def __init__(self, server_pid: int, url: str) -> None:
        self._server_pid = server_pid
        self._url = url
        self._complete: dict[int, str] | None = None  # the stubs when none was last missing
        self._suspects: list[str] = []

    def check(self) -> None:
        """Raise for a death that two calls in a row see. One may catch a load or an unload."""
        stubs, zombies = self._processes()
        suspects = []
        if stubs != self._complete:
            with suppress(SetupError):  # Triton is busy loading, or has just unloaded a model
                suspects = self._missing(stubs)
        # This needs no answer from Triton, whose index may be restricted.
        suspects += [f"a model's process (pid {pid})" for pid in zombies]
        for suspect in suspects:
            if suspect in self._suspects:
                raise SetupError(f"{suspect} died; was it out of memory?")
        self._suspects = suspects

    def _missing(self, stubs: dict[int, str]) -> list[str]:
        index = call(f"{self._url}/v2/repository/index", {})
        instances = {
            f"{model['name']}/{model['version']}": self._instances(model["name"], model["version"])
            for model in index
            if model.get("state") == "READY"
        }
        if len(stubs) >= sum(instances.values()):
            # The stub of a model that is on its way in or out can make up for a dead one.
            if not is_changing(index):
                self._complete = stubs
            return []
        return [
            f"the process of model {folder}"
            for folder, count in instances.items()
            if sum(f"/{folder}/" in command for command in stubs.values()) < count
        ]

    def _instances(self, name: str, version: str) -> int:
        config = call(f"{self._url}/v2/models/{quote(name)}/versions/{version}/config")
        groups = config["instance_group"] if config["backend"] == "python" else []
        return sum(group["count"] * max(1, len(group["gpus"])) for group in groups)

    def _processes(self) -> tuple[dict[int, str], list[int]]:
        """The live stubs' command lines by process id, and the ids of the models' zombies."""
        stubs = {}
        zombies = []
        children = []
        with suppress(psutil.Error):  # tritonserver may be a script that runs the server
            children = psutil.Process(self._server_pid).children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                if child.status() == psutil.STATUS_ZOMBIE:
                    if child.ppid() == self._server_pid or child.name() == ENGINE_PROCESS:
                        zombies.append(child.pid)
                elif _STUB in (command := " ".join(child.cmdline())):
                    stubs[child.pid] = command
        return stubs, zombies
