"""Builds and runs an image with Docker, or with buildah where no Docker engine runs."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.support.tiny import ROOT

IMAGE = "triton-lm:cpu"
BASE = "localhost/triton-lm-stand-in"
BASE_SOURCE = ROOT / "tests/image/base"
RELEASE = "bookworm"  # Debian 12, whose Python is 3.11
NEEDS = "a running Docker engine, or else root and the programs buildah and debootstrap"
_INDEX_SETTINGS = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS")


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def pip_flags():
    """Hands this environment's index and certificate settings to pip inside the build."""
    flags = [f"--build-arg={n}={os.environ[n]}" for n in _INDEX_SETTINGS if os.environ.get(n)]
    if certificates := os.environ.get("PIP_CERT"):
        flags += [
            f"--secret=id=pip-cert,src={certificates}",
            "--build-arg=PIP_CERT=/run/secrets/pip-cert",
        ]
    return flags


def wheel_folders():
    return [each for each in os.environ.get("PIP_FIND_LINKS", "").split() if os.path.isdir(each)]


def run_flags(volumes, environment, user):
    """Containers share the host's network, so that a server can stay on loopback."""
    flags = ["--network=host", *(f"--volume={each}" for each in volumes)]
    flags += [f"--env={name}={value}" for name, value in environment.items()]
    return [*flags, f"--user={user}"] if user else flags


class Docker:
    name = "triton-lm-image-check"

    def build(self):
        if wheel_folders():
            raise SystemExit("Docker cannot see the folders in PIP_FIND_LINKS; give URLs instead")
        debian = f"--build-arg=BASE=debian:{RELEASE}-slim"
        subprocess.run(["docker", "build", debian, "--tag", BASE, BASE_SOURCE], check=True)
        base = f"--build-arg=BASE={BASE}"
        subprocess.run(["docker", "build", base, *pip_flags(), "--tag", IMAGE, ROOT], check=True)
        (description,) = json.loads(output("docker", "image", "inspect", IMAGE))
        self.config, self.size = description["Config"], description["Size"]

    @contextmanager
    def start(self, arguments, volumes=(), environment=None, user=""):
        flags = [
            "--rm",
            f"--name={self.name}",
            "--shm-size=1g",
            *run_flags(volumes, environment, user),
        ]
        with subprocess.Popen(["docker", "run", *flags, IMAGE, *arguments]) as process:
            try:
                yield process
            finally:
                subprocess.run(["docker", "rm", "--force", self.name], capture_output=True)

    def execute(self, command):
        return subprocess.run(["docker", "exec", self.name, *command], capture_output=True)

    def terminate(self, process):
        output("docker", "kill", "--signal=TERM", self.name)


class Buildah:
    """It runs commands in a chroot. We apply the image's entry point and default arguments."""

    def __init__(self, folder):
        self._folder = folder
        storage = [f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"]
        self._buildah = ["buildah", *storage]

    def build(self):
        """A minimal Debian stands in for its slim image, so that no registry is needed."""
        tree = self._folder / "base"
        subprocess.run(["debootstrap", "--variant=minbase", RELEASE, tree], check=True)
        shutil.rmtree(tree / "var/cache/apt/archives")
        base = output(*self._buildah, "from", "scratch")
        output(*self._buildah, "add", "--quiet", base, tree, "/")
        output(*self._buildah, "config", "--env=PATH=/usr/sbin:/usr/bin", base)
        name = "localhost/debian"  # buildah would take a bare "debian" for the registry's
        output(*self._buildah, "commit", "--quiet", "--rm", "--format=docker", base, name)
        bud = [*self._buildah, "bud", "--isolation=chroot", "--pull-never", "--format=docker"]
        debian = f"--build-arg=BASE={name}"
        subprocess.run([*bud, debian, "--tag", BASE, BASE_SOURCE], check=True)
        flags = pip_flags()
        flags += [f"--volume={each}:{each}:ro" for each in wheel_folders()]
        flags += [f"--build-arg=BASE={BASE}", "--tag", IMAGE]
        subprocess.run([*bud, *flags, ROOT], check=True)
        description = json.loads(output(*self._buildah, "inspect", "--type=image", IMAGE))
        self.config = description["Docker"]["config"]
        self.size = sum(layer["size"] for layer in json.loads(description["Manifest"])["layers"])

    @contextmanager
    def start(self, arguments, volumes=(), environment=None, user=""):
        container = output(*self._buildah, "from", "--pull-never", IMAGE)
        flags = run_flags([*volumes, "/dev/shm:/dev/shm"], environment, user)
        self._run = [*self._buildah, "run", "--isolation=chroot", *flags, container, "--"]
        command = [*self._run, *self.config["Entrypoint"], *(arguments or self.config["Cmd"])]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    self.terminate(process)
        output(*self._buildah, "rm", container)

    def execute(self, command):
        return subprocess.run([*self._run, *command], capture_output=True)

    def terminate(self, process):
        """As an engine does, signal the container's first process alone."""
        descendants = psutil.Process(process.pid).children(recursive=True)
        first = next(each for each in descendants if "buildah" not in each.cmdline()[0])
        first.send_signal(signal.SIGTERM)


@contextmanager
def container_engine():
    if (
        shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        yield Docker()
        return
    if os.geteuid() or not (shutil.which("buildah") and shutil.which("debootstrap")):
        raise SystemExit(f"image-check needs {NEEDS}")
    with TemporaryDirectory(prefix="image-check-") as folder:
        Path(folder).chmod(0o755)  # the image's user must reach its root
        yield Buildah(Path(folder))
