"""Writes and reads config.pbtxt."""

import codecs
import re
import shutil
from dataclasses import fields
from functools import lru_cache
from pathlib import Path

from google.protobuf import text_encoding, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..api.errors import SetupError, first_line, suggest
from ..api.request import MAX_ROWS
from ..api.settings import Settings
from ..api.stamp import Stamp
from ..api.versions import parameters_of, stamp_of, versions_of
from ..contracts import CONTRACTS
from ..contracts.base import TensorSpec
from .runtime import has_runtime

_NOTES = {
    "format_version": "the layout of this directory; do not change it",
    "contract": "the family of clients whose tensors this model speaks",
    "engine": "the model that holds the weights and gets this model's requests",
    **{setting.name: setting.metadata["help"] for setting in fields(Settings)},
}


def parameter_line(name: str, value: str) -> str:
    escaped = text_encoding.CEscape(value, as_utf8=True)  # type: ignore[arg-type]
    return f'parameters {{ key: "{name}" value {{ string_value: "{escaped}" }} }}'


def write_config(stamp: Stamp, decoupled: bool) -> str:
    contract = CONTRACTS[stamp.contract]
    lines = [
        "# Stamped by triton-lm. Stamping the same name again replaces this file and the runtime.",
        "# The model's name is the directory's. After editing a parameter, reload the model.",
        'backend: "python"',
        "",
        "# Rows in one request. The engine batches requests itself: add no dynamic batching.",
        f"max_batch_size: {MAX_ROWS if contract.batched else 0}",
        "",
        "# A decoupled model can stream, and Triton refuses /infer and unary gRPC for it.",
        f"model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}",
        "",
        "# One instance, which chooses its own devices. KIND_GPU loads a copy on each GPU.",
        "instance_group [{ count: 1 kind: KIND_MODEL }]",
        "",
    ]
    for name, value in stamp.to_parameters().items():
        lines.append(f"# {_NOTES[name.partition('.')[0]]}")
        lines.append(parameter_line(name, value))
    lines += ["", "# Inputs are optional to Triton, so that the model can say what is missing."]
    lines += [_tensor("input", tensor) for tensor in contract.inputs]
    lines.append("")
    lines += [_tensor("output", tensor) for tensor in contract.outputs]
    lines.append("")
    return "\n".join(lines)


def _tensor(kind: str, tensor: TensorSpec) -> str:
    name, dtype, dims = tensor
    optional = " optional: true" if kind == "input" else ""
    return f'{kind} {{ name: "{name}" data_type: TYPE_{dtype} dims: {[*dims]}{optional} }}'


def missing_lines(model_dir: Path) -> list[str]:
    """What a config.pbtxt lacks for today's runtime.

    A missing setting has its default. Adding it would override every version's settings.json.
    """
    config = read_config(model_dir)
    name = read_parameters(model_dir).get("contract", "native")
    if name not in CONTRACTS:
        raise SetupError(f"{str(model_dir)!r} has an unknown contract; {suggest(name, CONTRACTS)}")
    lines = [] if "contract" in config.parameters else [parameter_line("contract", name)]
    for kind, tensors, declared in (
        ("input", CONTRACTS[name].inputs, config.input),
        ("output", CONTRACTS[name].outputs, config.output),
    ):
        names = {tensor.name for tensor in declared}
        lines += [_tensor(kind, tensor) for tensor in tensors if tensor.name not in names]
    return lines


def append_to_config(model_dir: Path, new_dir: Path, lines: list[str]) -> Path:
    """Write the longer config.pbtxt into `new_dir`, and return it."""
    content = (model_dir / "config.pbtxt").read_bytes()
    newline = "\r\n" if b"\r\n" in content else "\n"
    new_dir.mkdir(exist_ok=True)
    file = new_dir / "config.pbtxt"
    file.write_bytes(content + newline.join(["", *lines, ""]).encode())
    shutil.copymode(model_dir / "config.pbtxt", file)
    return file


def is_served(model_dir: Path, version: int) -> bool:
    """Whether the version_policy that its user wrote, if any, admits this version."""
    policy = read_config(model_dir).version_policy
    if policy.HasField("specific"):
        return version in policy.specific.versions
    newer = sum(other > version for other in versions_of(model_dir))
    return not policy.HasField("latest") or newer < policy.latest.num_versions


def read_config(model_dir: Path) -> ModelConfig:
    file = model_dir / "config.pbtxt"
    try:
        config = ModelConfig.FromString(_parse(file.read_text("utf-8-sig")))
    except UnicodeError:
        raise SetupError(f"{str(file)!r} is not UTF-8; save it as UTF-8 without a BOM") from None
    except (OSError, ValueError, text_format.ParseError) as error:
        raise SetupError(f"cannot read {str(file)!r}: {first_line(error)}") from None
    if not config.ListFields():
        raise SetupError(f"{str(file)!r} is empty; restore it, or remove its model and stamp again")
    return config


@lru_cache
def _parse(text: str) -> bytes:
    """protobuf parses text in Python, and one command reads each config many times."""
    config = text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
    return bytes(config.SerializeToString())


def read_parameters(model_dir: Path) -> dict[str, str]:
    return {name: value.string_value for name, value in read_config(model_dir).parameters.items()}


def version_parameters(model_dir: Path, version: int) -> dict[str, str]:
    return parameters_of(model_dir / str(version), read_parameters(model_dir))


def choose_version(model_dir: Path, version: int | None) -> int:
    """The version that a command's user means: the newest, unless they name one."""
    read_config(model_dir)  # its error is the one for a folder that is no model
    versions = versions_of(model_dir)
    if not versions:
        raise SetupError(f"{str(model_dir)!r} has no version, such as 1/; stamp it again")
    if version is not None and version not in versions:
        listed = ", ".join(map(str, versions))
        raise SetupError(f"{str(model_dir)!r} has no version {version}; it has {listed}")
    return versions[-1] if version is None else version


def read_stamp(model_dir: Path, version: int | None = None) -> Stamp:
    """What a version serves, as its load will read it."""
    folder = model_dir / str(choose_version(model_dir, version))
    return stamp_of(folder, read_parameters(model_dir))


def served_stamps(model_dir: Path) -> list[Stamp]:
    """Those of the versions that Triton will load, or none for a model that is not ours."""
    if stamped_parameters(model_dir) is None:
        return []
    versions = versions_of(model_dir)
    if not read_config(model_dir).HasField("version_policy"):
        versions = versions[-1:]
    return [read_stamp(model_dir, version) for version in versions if is_served(model_dir, version)]


def stamped_parameters(model_dir: Path) -> dict[str, str] | None:
    """The parameters of a directory that triton-lm stamped, or None for anything else.

    It raises for a directory that holds our runtime and a config that cannot be read.
    """
    if model_dir.is_symlink() or not has_runtime(model_dir):
        return None
    parameters = read_parameters(model_dir)
    return parameters if "format_version" in map(str.lower, parameters) else None


def require_readable_by_triton(model_dir: Path) -> None:
    """Name the faults in a config.pbtxt for which Triton's own error is misleading."""
    file = model_dir / "config.pbtxt"
    content = file.read_bytes() if file.is_file() else b""
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SetupError(
            f"{str(file)!r} starts with a byte order mark (BOM), which Triton cannot read; "
            "save it as UTF-8 without one"
        )
    if has_runtime(model_dir) and not re.sub(rb"#.*", b"", content).strip():
        read_config(model_dir)  # raises if it is empty or missing
        raise SetupError(
            f"{str(file)!r} ends its lines with CR alone, so Triton reads it as one comment; "
            "save it with LF or CRLF"
        )


def changes(old_dir: Path, new_dir: Path, version: int) -> list[str]:
    """What the old directory's config says and the new one's does not, apart from its tensors."""
    old = read_config(old_dir)
    new = read_config(new_dir)
    fields_changed = [
        field.name
        for field, value in old.ListFields()
        if field.name not in ("input", "output", "parameters") and value != getattr(new, field.name)
    ]
    before = version_parameters(old_dir, version)
    return fields_changed + changed_parameters(before, read_parameters(new_dir))


def changed_parameters(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [
        f"{name} (was {value!r})" for name, value in sorted(old.items()) if new.get(name) != value
    ]
