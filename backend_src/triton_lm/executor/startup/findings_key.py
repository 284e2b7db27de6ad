"""Names everything that the checks' findings depend on. A change to any of it is a miss."""

import os
import platform
import sys
from hashlib import sha256
from pathlib import Path

import torch
import transformers

from ... import start_cache
from ...api.errors import SetupError
from ...api.settings import Settings
from ...checkpoint.files import files_of
from ...checkpoint.hub import fetch
from ...kernels.cpu import library
from ...loading.findings import Findings
from ...loading.loaded import LoadedModel

_PACKAGE = Path(__file__).parents[2]
_CPU_FIELDS = ("model name", "flags", "Features", "CPU part")  # on x86, and on ARM
_DRIVER = Path("/proc/driver/nvidia/version")
# How the names of the variables begin that choose a library's kernels or its arithmetic.
_VARIABLES = (
    *("TORCH_", "PYTORCH", "ATEN_", "MKL_", "DNNL_", "ONEDNN_", "USE_HUB_KERNELS", "BNB_"),
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "TRITON_INTERPRET", "TRITON_F32", "TRITON_PTXAS"),
)


class FindingsKey:
    def __init__(self, settings: Settings, model_dir: str) -> None:
        """Make it before the weights are read, so that it notices files which change meanwhile."""
        self._settings = settings
        self._model_dir = model_dir
        # Ranks must take the same steps, and a checkpoint's own code may import anything.
        is_keepable = settings.tensor_parallel == 1 and not settings.trust_remote_code
        self._files = self._describe_files() if is_keepable and start_cache.is_on() else None

    def open(self, loaded: LoadedModel) -> Findings:
        if not self._files or loaded.fallbacks or self._files != self._describe_files():
            return Findings()
        try:
            key = [self._settings, self._files, _model(loaded), _software(), _hardware(loaded)]
        except OSError:  # what cannot be named may have changed
            return Findings()
        return Findings(start_cache.Entry("findings", ascii(key).encode()))

    def _describe_files(self) -> list[object] | None:
        try:
            folders = [fetch(*source, self._model_dir) for source in self._settings.sources]
            return [_identity(file) for folder in folders for file in files_of(folder)]
        except (OSError, SetupError):  # the load reports it
            return None


def _identity(file: Path) -> tuple[object, ...]:
    status = file.stat()
    target = file.resolve()
    if target.parent.name == "blobs":  # the hub's cache names a file by the hash of its content
        return file.name, target.name, status.st_size, status.st_mtime_ns
    return file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _model(loaded: LoadedModel) -> list[object]:
    """What the load has chosen, which may depend on the memory that was free."""
    device_map = getattr(loaded.model, "hf_device_map", None)
    dtypes = loaded.precision.name, loaded.dtype, loaded.half_dtype
    return [dtypes, loaded.places, device_map, loaded.context, loaded.vision is None]


def _software() -> list[object]:
    source = sha256()
    for file in sorted(_PACKAGE.rglob("*")):
        if file.suffix in (".py", ".c", ".h"):
            source.update(file.read_bytes())
    # These folders' names hold the version of every installed library.
    libraries = [found.name for folder in sys.path for found in Path(folder).glob("*.dist-info")]
    imported = sys.version, platform.libc_ver(), torch.__version__, transformers.__version__
    variables = [item for item in os.environ.items() if item[0].startswith(_VARIABLES)]
    return [source.hexdigest(), sorted(libraries), imported, sorted(variables)]


def _hardware(loaded: LoadedModel) -> list[object]:
    lines = Path("/proc/cpuinfo").read_text("latin-1").splitlines()
    cpu = sorted({line for line in lines if line.startswith(_CPU_FIELDS)})
    if loaded.device.type == "cuda":
        gpus = [torch.cuda.get_device_name(device) for device in loaded.devices]
        return [cpu, gpus, _DRIVER.read_bytes()]
    # It has been loaded by now, unless the model goes without it.
    kernels = library.load() if library.load.cache_info().currsize else None
    return [cpu, kernels and Path(kernels.functions._name).name]  # a digest of its flags and bytes
