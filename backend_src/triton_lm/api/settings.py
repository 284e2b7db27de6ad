"""A model's settings. Each field is a build flag, a config.pbtxt parameter and a loader input."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from .errors import SetupError, brief, suggest
from .generation_config import parse_names
from .hosts import parse_hosts
from .loras import PREFIX, Lora, lora_names
from .tasks import TASKS

PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8", "nf4", "int4", "int8-weights")
TOOL_FORMATS = (
    *("auto", "hermes", "qwen-xml", "llama3", "mistral", "mistral-list"),
    *("glm", "glm-lines", "lfm", "gemma4"),
    *("deepseek-v3", "deepseek-v3.1", "deepseek-v3.2", "deepseek-v4", "deepseek-v4.1"),
    *("kimi-k2", "minimax-m1", "minimax-m2", "olmo3", "harmony", "muse", "inkling", "hermes-list"),
)
MAX_SCORED = 128  # prompt positions with logits in one step, which bounds [rows, vocab] tensors

# The settings that name a hub id or a folder, each with the one that has its revision.
SOURCES = {"checkpoint": "revision", "adapter": "adapter_revision", "draft_model": "draft_revision"}

_FOR_LORA_FOLDER = ("lora_slots", "max_lora_rank", "lora_targets")
# The settings that a model which pools has no use for.
_FOR_GENERATING = {
    *("lora_folder", *_FOR_LORA_FOLDER),
    *("lora", "image_hosts", "tool_format", "drop_generation_settings"),
    *("speculative_tokens", "draft_model", "draft_revision", "draft_precision"),
    *("kv_cache_memory", "prefix_cache", "offload_folder"),
    *("tensor_parallel", "local_ranks", "rank_address", "join_timeout"),
}

T = TypeVar("T")
Device = int | str  # as accelerate names them: a GPU's index, "cpu" or "disk"
_ANY_HOST = ("0.0.0.0", "::")
_MAP_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def parse_size(value: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", value.strip().lower())
    if not match or not float(match[1]):
        raise ValueError("a size such as 512MiB or 4GB")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def parse_max_memory(value: str) -> dict[Device, int]:
    limits: dict[Device, int] = {}
    for part in value.split(","):
        if not (match := re.fullmatch(r"\s*(?:cpu|(?:cuda:)?(\d+))\s*[=:](.+)", part)):
            raise ValueError("a list such as 0=20GiB,cpu=64GiB")
        limits[int(match[1]) if match[1] else "cpu"] = parse_size(match[2])
    return limits


def parse_device_map(value: str) -> str | dict[str, Device]:
    if value in _MAP_STRATEGIES:
        return value
    expected = f"{', '.join(_MAP_STRATEGIES)}, cpu, cuda:N or a JSON object of module to device"
    try:
        places = json.loads(value) if value.startswith("{") else {"": value}
    except ValueError:
        raise ValueError(expected) from None
    devices: dict[str, Device] = {}
    for module, place in places.items():
        if not (match := re.fullmatch(r"(cpu|disk)|cuda|(?:cuda:)?(\d+)", str(place))):
            raise ValueError(expected)
        devices[module] = match[1] or int(match[2] or 0)
    return devices


def parse_address(value: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d+)", value)
    if not (match and 0 < int(match[3]) < 65536) or (host := match[1] or match[2]) in _ANY_HOST:
        raise ValueError("HOST:PORT with one machine's name or address, such as 10.0.0.1:29500")
    return host, int(match[3])


def is_split(places: Collection[Device]) -> bool:
    """Whether weights in these places are anything but a whole model on one device."""
    return len(places) > 1 or "disk" in places


def _one_of(*choices: str) -> Callable[[str], None]:
    def check(value: str) -> None:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")

    return check


def _between(low: int, high: int) -> Callable[[int], None]:
    def check(value: int) -> None:
        if not low <= value <= high:
            raise ValueError(f"an integer from {low} to {high}")

    return check


def _setting(default: T, help: str, check: Callable[[Any], object] | None = None) -> T:
    return field(default=default, metadata={"help": help, "check": check})


@dataclass(frozen=True)
class Settings:
    checkpoint: str = _setting("", "hub id, absolute folder, or ./folder in the model directory")
    revision: str = _setting("", "hub branch, tag or commit; build pins it to a commit")
    task: str = _setting(
        "generate", f"{', '.join(TASKS)}; build finds it from the checkpoint", _one_of(*TASKS)
    )
    adapter: str = _setting("", "PEFT LoRA to merge at load: a hub id or a folder")
    adapter_revision: str = _setting("", "the adapter's hub branch, tag or commit")
    lora: tuple[Lora, ...] = _setting((), "a PEFT LoRA that requests choose by this name")
    lora_folder: str = _setting(
        "", "a folder whose subfolders are LoRAs, each loaded when a request first names it"
    )
    lora_slots: int = _setting(
        8, "how many LoRAs of lora_folder are held at once", _between(1, 256)
    )
    max_lora_rank: int = _setting(32, "the largest rank in lora_folder", _between(1, 1024))
    lora_targets: str = _setting(
        "", "the layers that LoRAs in lora_folder may change, as in q_proj,v_proj; unset is all"
    )
    trust_remote_code: bool = _setting(False, "run Python code that comes with the checkpoint")
    text_only: bool = _setting(False, "leave out a checkpoint's vision tower, and refuse images")
    precision: str = _setting(
        "auto",
        f"{', '.join(PRECISIONS)}; auto is half on CUDA and fp32 on the CPU",
        _one_of(*PRECISIONS),
    )
    device_map: str = _setting(
        "auto", "an accelerate strategy, cpu, cuda:N, or JSON of module to device", parse_device_map
    )
    max_memory: str = _setting(
        "", "most weight memory per device, as in 0=20GiB,cpu=64GiB", parse_max_memory
    )
    offload_folder: str = _setting("", "a folder where weights that do not fit may stay")
    tensor_parallel: int = _setting(
        1, "the number of ranks, each with a GPU, that share every layer", _between(1, 64)
    )
    local_ranks: int = _setting(
        0, "how many ranks run on Triton's machine; 0 is all of them", _between(0, 64)
    )
    rank_address: str = _setting(
        "", "HOST:PORT of Triton's machine on a private network, for other ranks", parse_address
    )
    join_timeout: int = _setting(300, "seconds for all ranks to join", _between(1, 86400))
    kv_cache_memory: str = _setting(
        "", "size of the KV cache, as in 4GiB; unset sizes it from free memory", parse_size
    )
    max_model_len: int = _setting(
        0, "most prompt plus new tokens; 0 is the checkpoint's own limit", _between(0, 1 << 24)
    )
    max_batch_tokens: int = _setting(
        0, "most tokens in one step; 0 is 256 on the CPU and 2048 on CUDA", _between(0, 1 << 16)
    )
    max_sequences: int = _setting(256, "most sequences running at once", _between(1, 4096))
    max_queue: int = _setting(
        1024, "most sequences accepted beyond those that can run", _between(0, 1 << 20)
    )
    request_timeout: int = _setting(
        600, "seconds allowed to a request that sets no deadline", _between(1, 86400)
    )
    step_timeout: int = _setting(
        300, "seconds that one step may take before health checks fail", _between(1, 86400)
    )
    special_tokens_in_messages: bool = _setting(
        False, "read a special token's name in a chat message as that token; for trusted callers"
    )
    image_hosts: str = _setting(
        "", "hosts that images may be fetched from, as in example.com,10.0.0.5:9000", parse_hosts
    )
    chat_template: str = _setting(
        "", "a Jinja file that replaces the checkpoint's chat template; build copies it"
    )
    tool_format: str = _setting(
        "auto",
        f"how the model writes tool calls: {', '.join(TOOL_FORMATS)}; auto asks its template",
        _one_of(*TOOL_FORMATS),
    )
    drop_generation_settings: str = _setting(
        "", "settings of the checkpoint's generation config to ignore, as in a,b", parse_names
    )
    prefix_cache: bool = _setting(True, "reuse the cache of prompts seen before")
    speculative_tokens: int = _setting(
        8, "most tokens drafted for a sequence in one step; 0 is off", _between(0, 32)
    )
    draft_model: str = _setting(
        "", "a smaller checkpoint with the same vocabulary, or an EAGLE-3 head, which drafts tokens"
    )
    draft_revision: str = _setting("", "the draft model's hub branch, tag or commit")
    draft_precision: str = _setting("auto", "the draft model's precision", _one_of(*PRECISIONS))
    overlap: str = _setting(
        "auto",
        "schedule the next step while one runs: on, off, or auto, which is on for one GPU",
        _one_of("auto", "on", "off"),
    )
    eager: bool = _setting(False, "use plain torch only: no kernels, fused modules or CUDA graphs")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            check = setting.metadata["check"]
            try:
                if check and value != setting.default:
                    check(value)
            except ValueError as error:
                raise SetupError(f"{setting.name} must be {error}, got {brief(value)}") from None
        for name in sorted(vars(self).keys() - settings_for(self.task)):
            if getattr(self, name) != getattr(Settings, name):
                raise SetupError(f"{name} does not apply when the task is {self.task}; drop it")
        places = parse_device_map(self.device_map)
        is_placed_apart = isinstance(places, dict) and is_split(places.values())
        if is_placed_apart and self.task != "generate":
            raise SetupError(f"device_map must name one device when the task is {self.task}")
        if is_placed_apart and self.max_memory:
            raise SetupError("max_memory cannot limit a device_map that places modules; drop one")
        for name in () if self.lora_folder else _FOR_LORA_FOLDER:
            if getattr(self, name) != getattr(Settings, name):
                raise SetupError(f"{name} needs lora_folder")
        if (self.lora or self.lora_folder) and self.adapter:
            raise SetupError("adapter would change the base of every lora; make it a lora too")
        if self.image_hosts and self.text_only:
            raise SetupError("image_hosts has nothing to do when text_only is set; drop one")
        if self.draft_model and not self.speculative_tokens:
            raise SetupError("draft_model has nothing to do when speculative_tokens is 0; drop one")
        if not self.draft_model and (self.draft_revision or self.draft_precision != "auto"):
            raise SetupError("draft_revision and draft_precision need draft_model")
        self._check_ranks()

    def _check_ranks(self) -> None:
        if self.local_ranks > self.tensor_parallel:
            raise SetupError(f"local_ranks must be at most tensor_parallel, {self.tensor_parallel}")
        if (0 < self.local_ranks < self.tensor_parallel) != bool(self.rank_address):
            raise SetupError(
                "ranks on other machines need both rank_address and a local_ranks below "
                "tensor_parallel; give both or neither"
            )
        clashes = {
            "adapter": self.adapter,
            "lora": self.lora,
            "lora_folder": self.lora_folder,
            "a device_map other than auto or cpu": self.device_map not in ("auto", "cpu"),
            "max_memory": self.max_memory,
            "offload_folder": self.offload_folder,
        }
        for name in filter(clashes.get, clashes) if self.tensor_parallel > 1 else ():
            raise SetupError(f"tensor_parallel cannot be used with {name}; drop one")

    @property
    def sources(self) -> list[tuple[str, str]]:
        """Each hub id or folder that a load reads, with its revision."""
        pairs = [(getattr(self, name), getattr(self, SOURCES[name])) for name in SOURCES]
        pairs += [(lora.source, lora.revision) for lora in self.lora]
        return [pair for pair in pairs if pair[0]]

    def to_parameters(self) -> dict[str, str]:
        names = settings_for(self.task) - {"lora"}
        return {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in vars(self).items()
            if name in names
        } | {PREFIX + lora.name: lora.value for lora in self.lora}

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> "Settings":
        defaults = vars(cls())
        loras = (Lora.parse(name, parameters[PREFIX + name]) for name in lora_names(parameters))
        values: dict[str, Any] = {"lora": tuple(loras)}
        for name, written in parameters.items():
            if name.startswith(PREFIX):
                continue
            if name == "lora":
                raise SetupError(f"each LoRA is a parameter of its own, written {PREFIX}NAME")
            if name not in defaults:
                raise SetupError(f"unknown parameter {brief(name)}; {suggest(name, defaults)}")
            value = written.strip()
            if not value:
                continue
            if isinstance(defaults[name], bool):
                if value.lower() not in ("true", "false", "1", "0"):
                    raise SetupError(f"{name} must be true or false, got {brief(value)}")
                values[name] = value.lower() in ("true", "1")
            elif isinstance(defaults[name], int):
                if not value.isdecimal():
                    raise SetupError(f"{name} must be a whole number, got {brief(value)}")
                values[name] = int(value)
            else:  # a folder's name may end in a space
                values[name] = written if name in (*SOURCES, "lora_folder") else value
        if "checkpoint" not in values:
            raise SetupError("the parameter checkpoint is missing; stamp the model again")
        return cls(**values)


def settings_for(task: str) -> set[str]:
    """The names of the settings that a model with this task uses."""
    names = {setting.name for setting in fields(Settings)}
    return names if task == "generate" else names - _FOR_GENERATING
