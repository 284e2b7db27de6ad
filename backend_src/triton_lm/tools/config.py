"""Writes and reads config.pbtxt."""

from dataclasses import fields
from pathlib import Path

from google.protobuf import text_encoding, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ..contracts import CONTRACTS
from ..errors import SetupError, first_line
from ..request import MAX_ROWS
from ..settings import Settings
from ..stamp import Stamp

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
        "# Stamped by triton-lm. Stamping the same name again replaces this directory.",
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
        lines.append(f"# {_NOTES[name]}")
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


def read_parameters(model_dir: Path) -> dict[str, str]:
    file = model_dir / "config.pbtxt"
    try:
        config = text_format.Parse(file.read_text("utf-8"), ModelConfig(), allow_unknown_field=True)
    except (OSError, ValueError, text_format.ParseError) as error:
        raise SetupError(f"cannot read {str(file)!r}: {first_line(error)}") from None
    return {name: value.string_value for name, value in config.parameters.items()}


def stamped_parameters(model_dir: Path) -> dict[str, str] | None:
    """The parameters of a directory that triton-lm stamped, or None for anything else."""
    if model_dir.is_symlink() or not (model_dir / "1/triton_lm").is_dir():
        return None
    try:
        parameters = read_parameters(model_dir)
    except SetupError:
        return None
    return parameters if "format_version" in parameters else None
