"""Reads the files of sentence-transformers, and refuses by name what we would not apply.

Its model is a list of modules, each with a folder: a transformer, and then what follows it.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..api.errors import SetupError, brief
from .configs import inside, parse_json, read_json

MODULES = "modules.json"
OPTIONS = "config_sentence_transformers.json"
TRANSFORMER_CONFIGS = tuple(  # the first that has any setting counts
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # the first that exists counts

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_Size = Annotated[int, Meta(gt=0)]
_T = TypeVar("_T")
_C = TypeVar("_C", bound="_Config")

_LIBRARY = "sentence_transformers."
_ON_THE_VECTOR = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}


class Module(NamedTuple):
    kind: str  # the name of a class of sentence-transformers, or the whole path of another's
    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "config.json"

    @property
    def weights(self) -> Path | None:
        files = (self.folder / name for name in DENSE_WEIGHTS)
        return next(filter(Path.is_file, files), None) if self.kind == "Dense" else None


class _Entry(Struct):
    type: str
    path: str


class _Config(Struct):
    """Its fields are the keys that we apply. Any other must be empty, or be named below."""

    harmless: ClassVar[Collection[str]] = ()  # they change no result
    assumed: ClassVar[dict[str, Any]] = {}  # they may have this value alone


class Options(_Config):
    harmless = ("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules")

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None
    activation_fn: str | None = None  # of a cross-encoder


class _TokenizerArguments(Struct, forbid_unknown_fields=True):
    model_max_length: _Size | None = None
    padding_side: str = ""  # we do not pad
    trust_remote_code: bool = False  # sentence-transformers drops it too


class _Modality(Struct):
    """How one kind of input goes through the transformer."""

    method: str
    method_output_name: str | list[str] | None


class TransformerConfig(_Config):
    harmless = ("unpad_inputs",)
    assumed: ClassVar[dict[str, Any]] = {
        "transformer_task": "feature-extraction",
        "module_output_name": "token_embeddings",
    }
    output: ClassVar[str] = "last_hidden_state"

    max_seq_length: _Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, _Modality] = {}  # we take only text, perhaps as a message
    tokenizer_args: _TokenizerArguments | None = None  # the older name of the next
    processor_kwargs: _TokenizerArguments | None = None

    def __post_init__(self) -> None:
        if not self.modality_config:
            return
        modality = self.modality_config.get("message") or self.modality_config.get("text")
        if modality != _Modality("forward", self.output):
            raise ValueError(f"modality_config must give text the {self.output} of forward")

    @property
    def max_length(self) -> int | None:
        arguments = self.tokenizer_args or self.processor_kwargs or _TokenizerArguments()
        return arguments.model_max_length or self.max_seq_length


class _TransformerWithHeadConfig(TransformerConfig):
    assumed: ClassVar[dict[str, Any]] = {
        "transformer_task": "sequence-classification",
        "module_output_name": "scores",
    }
    output = "logits"


class PoolingConfig(_Config):
    harmless = ("embedding_dimension", "word_embedding_dimension")

    include_prompt: bool = True
    pooling_mode: Pooling | Annotated[tuple[Pooling, ...], Meta(min_length=1)] | None = None
    # Older releases have a flag for each mode.
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> tuple[Pooling, ...]:
        if isinstance(self.pooling_mode, str):
            return (self.pooling_mode,)
        flags: dict[Pooling, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        flagged = tuple(mode for mode, is_set in flags.items() if is_set)
        return self.pooling_mode or flagged or ("mean",)


class DenseConfig(_Config):
    harmless = ("in_features", "out_features", "bias")  # its weights show them
    assumed = _ON_THE_VECTOR

    activation_function: str = "torch.nn.Tanh"


class NormalizeConfig(_Config):
    assumed = _ON_THE_VECTOR


class Pipeline(NamedTuple):
    """It has the defaults for a checkpoint of plain transformers."""

    options: Options
    transformer: TransformerConfig
    modules: list[Module]  # after the transformer: none, or Pooling and then Dense and Normalize


def read_pipeline(folder: Path, with_head: bool) -> Pipeline:
    if not has_modules(folder):
        return Pipeline(Options(), TransformerConfig(), [])
    modules = _supported_modules(folder, with_head)
    options = _read(folder / OPTIONS, Options) if os.path.lexists(folder / OPTIONS) else Options()
    if (name := options.default_prompt_name) and name not in options.prompts:
        raise SetupError(
            f"in {str(folder / OPTIONS)!r}, default_prompt_name is {brief(name)}, "
            "which is none of its prompts; repair it"
        )
    kind = _TransformerWithHeadConfig if with_head else TransformerConfig
    files = filter(os.path.lexists, (folder / name for name in TRANSFORMER_CONFIGS))
    file = next(filter(read_json, files), None)
    return Pipeline(options, _read(file, kind) if file else kind(), modules)


def has_modules(folder: Path) -> bool:
    return os.path.lexists(folder / MODULES)


def model_type_of(folder: Path) -> str:
    """The class that loads a checkpoint which has modules, such as CrossEncoder."""
    file = folder / OPTIONS
    values = read_json(file) if os.path.lexists(file) else {}
    return _convert(file, values, Options).model_type


def modules_in_subfolders(folder: Path) -> list[Module]:
    """For copying and checking files. It refuses nothing, since a generator reads no module."""
    with suppress(SetupError):
        return [module for module in _list_modules(folder) if module.folder != folder]
    return []


def require_transformer_at_top(folder: Path) -> None:
    modules = _list_modules(folder)
    file = folder / MODULES
    if not modules or modules[0].kind != "Transformer":
        raise _unsupported(file, "the first module", modules[0].kind if modules else None)
    if modules[0].folder != folder:
        raise SetupError(
            f"{str(file)!r} has its transformer in the subfolder {brief(modules[0].folder.name)}; "
            "load the checkpoint with today's sentence-transformers, and save it again"
        )


def read_module(module: Module, kind: type[_C]) -> _C:
    return _read(module.config, kind)


def torch_class(file: Path, path: object, known: Collection[str]) -> str:
    """The last part of an activation's path, as in torch.nn.modules.activation.Tanh."""
    package, _, name = str(path).rpartition(".")
    if not f"{package}.".startswith("torch.nn.") or name not in known:
        raise SetupError(
            f"in {str(file)!r}, the activation must be one of torch.nn's {', '.join(known)}, "
            f"got {brief(path)}"
        )
    return name


def _list_modules(folder: Path) -> list[Module]:
    file = folder / MODULES
    modules = []
    for entry in _convert(file, parse_json(file), list[_Entry]):
        kind = entry.type.rpartition(".")[2] if entry.type.startswith(_LIBRARY) else entry.type
        modules.append(Module(kind, folder / inside(file, entry.path)))
    return modules


def _supported_modules(folder: Path, with_head: bool) -> list[Module]:
    require_transformer_at_top(folder)
    # Dropout acts only in training.
    modules = [module for module in _list_modules(folder)[1:] if module.kind != "Dropout"]
    for place, module in enumerate(modules):
        expected = ("Dense", "Normalize") if place else ("Pooling",)
        if with_head or module.kind not in expected:
            raise SetupError(
                f"{str(folder / MODULES)!r} has the module {brief(module.kind)}, which triton-lm "
                "cannot apply there; it runs a Transformer with a classifying head, or one "
                "followed by Pooling and then by Dense and Normalize"
            )
    if not modules and not with_head:
        raise SetupError(f"{str(folder / MODULES)!r} has no Pooling, and so gives no one vector")
    return modules


def _read(file: Path, kind: type[_C]) -> _C:
    values = read_json(file)
    for key, value in values.items():
        is_known = key in kind.__struct_fields__ or key in kind.harmless
        if value and not is_known and value != kind.assumed.get(key):
            raise _unsupported(file, key, value)
    return _convert(file, values, kind)


def _convert(file: Path, values: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(values, kind)
    except (msgspec.ValidationError, UnicodeError) as error:  # the second is for a lone surrogate
        raise SetupError(f"cannot use {str(file)!r}: {error}") from None


def _unsupported(file: Path, what: str, value: object) -> SetupError:
    return SetupError(f"in {str(file)!r}, {what} is {brief(value)}, which triton-lm cannot apply")
