"""The parameters in a stamped directory's config.pbtxt, and their format version."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields

from .errors import SetupError, brief
from .loras import PREFIX
from .settings import Settings
from .tasks import TASKS

FORMAT_VERSION = 1
_NAMES = {"format_version", "contract", "engine", *(field.name for field in fields(Settings))}


def holds_engine(parameters: Collection[str]) -> bool:
    """Whether a model with these parameter names, which may be anyone's, is one of our engines."""
    return "format_version" in parameters and "checkpoint" in parameters


@dataclass(frozen=True)
class Stamp:
    """All the parameters of one model directory."""

    contract: str
    source: Settings | str  # the engine's settings, or the name of the model that holds it

    def __post_init__(self) -> None:
        """A model that pools has the contract of its task's name, and no other model has one."""
        task = self.source.task if isinstance(self.source, Settings) else "generate"
        if task != (self.contract if self.contract in TASKS else "generate"):
            raise SetupError(
                f"the task {task} does not fit the contract {brief(self.contract)}, whose tensors "
                "config.pbtxt declares; stamp the model again with --task"
            )

    def to_parameters(self) -> dict[str, str]:
        source = self.source
        own = source.to_parameters() if isinstance(source, Settings) else {"engine": source}
        return {"format_version": str(FORMAT_VERSION), "contract": self.contract, **own}

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> "Stamp":
        for name in parameters:
            if (meant := name.strip().lower().replace("-", "_")) in _NAMES and name != meant:
                raise SetupError(f"the parameter {brief(name)} must be written {meant}")
            if meant.startswith(PREFIX) and not name.startswith(PREFIX):
                raise SetupError(f"the parameter {brief(name)} must start with {PREFIX}")
        # Other upper-case parameters, such as EXECUTION_ENV_PATH, are Triton's or the user's.
        ours = {name: value for name, value in parameters.items() if not name.isupper()}
        if not ours:
            raise SetupError("config.pbtxt is empty or has no parameters; stamp the model again")
        if (version := ours.pop("format_version", None)) != str(FORMAT_VERSION):
            raise SetupError(
                f"format_version is {brief(version)} and this triton-lm reads {FORMAT_VERSION}; "
                "upgrade triton-lm or stamp the model again"
            )
        if "contract" not in ours:
            raise SetupError("the parameter contract is missing; run triton-lm upgrade REPOSITORY")
        contract = ours.pop("contract")
        if "engine" not in ours:
            return cls(contract, Settings.from_parameters(ours))
        for name in ours.keys() - {"engine"}:
            raise SetupError(f"the parameter {brief(name)} belongs in the model {ours['engine']}")
        return cls(contract, ours["engine"])
