"""Writes and reads config.pbtxt."""

import codecs
import re
from dataclasses import fields
from pathlib import Path

from google.protobuf import text_encoding, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..api.errors import SetupError, first_line
from ..api.request import MAX_ROWS
from ..api.settings import Settings
from ..api.stamp import Stamp
from ..contracts import CONTRACTS

_NOTES = {
    "format_version": "the layout of this directory; do not change it",
    "contract": "the family of clients whose tensors this model speaks",
    "engine": "the model that holds the weights and gets this model's requests",
    **{setting.name: setting.metadata["help"] for setting in fields(Settings)},
}


def _quoted(value: str) -> str:
    return f'"{text_encoding.CEscape(value, as_utf8=True)}"'  # type: ignore[arg-type]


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
        lines.append(f'parameters {{ key: "{name}" value {{ string_value: {_quoted(value)} }} }}')
    lines += ["", "# Inputs are optional to Triton, so that the model can say what is missing."]
    for kind, tensors, extra in (
        ("input", contract.inputs, " optional: true"),
        ("output", contract.outputs, ""),
    ):
        for name, dtype, dims in tensors:
            lines.append(
                f'{kind} {{ name: "{name}" data_type: TYPE_{dtype} dims: {[*dims]}{extra} }}'
            )
        lines.append("")
    return "\n".join(lines)


def read_config(model_dir: Path) -> ModelConfig:
    file = model_dir / "config.pbtxt"
    try:
        text = file.read_text("utf-8-sig")
        config = text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
    except UnicodeError:
        raise SetupError(f"{str(file)!r} is not UTF-8; save it as UTF-8 without a BOM") from None
    except (OSError, ValueError, text_format.ParseError) as error:
        raise SetupError(f"cannot read {str(file)!r}: {first_line(error)}") from None
    if not config.ListFields():
        raise SetupError(f"{str(file)!r} is empty; restore it, or remove its model and stamp again")
    return config


def read_parameters(model_dir: Path) -> dict[str, str]:
    return {name: value.string_value for name, value in read_config(model_dir).parameters.items()}


def has_runtime(model_dir: Path) -> bool:
    return (model_dir / "1/triton_lm").is_dir()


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


def changes(old_dir: Path, new_dir: Path) -> list[str]:
    """What the old config.pbtxt says and the new one does not, apart from its tensors."""
    old, new = read_config(old_dir), read_config(new_dir)
    parameters = read_parameters(new_dir)
    fields_changed = [
        field.name
        for field, value in old.ListFields()
        if field.name not in ("input", "output", "parameters") and value != getattr(new, field.name)
    ]
    return fields_changed + [
        f"{name} (was {value!r})"
        for name, value in sorted(read_parameters(old_dir).items())
        if parameters.get(name) != value
    ]
