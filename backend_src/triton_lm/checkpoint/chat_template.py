"""Reads chat templates that are not the checkpoint's: the setting's file, and a LoRA's own."""

from pathlib import Path

from ..api.errors import SetupError, first_line
from ..api.loras import ChatStyle
from .configs import TOKENIZER_CONFIG, read_configs


def read_chat_template(file: Path) -> str:
    # Both take seconds to import, which `build` spends only when it has a template to check.
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    subject = f"the chat template {str(file)!r}"
    try:
        source = file.read_text("utf-8-sig")
        render_jinja_template([], chat_template=source)  # with no chat, this only compiles it
    except UnicodeError:
        raise SetupError(f"{subject} is not UTF-8; save it as UTF-8") from None
    except OSError as error:
        raise SetupError(f"cannot read {subject}: {error.strerror}") from None
    except TemplateSyntaxError as error:
        raise SetupError(f"{subject}, line {error.lineno}: {first_line(error)}") from None
    if "messages" not in source:
        raise SetupError(f"{subject} never uses `messages`; give a Jinja chat template in UTF-8")
    return source


def read_chat_style(folder: Path) -> ChatStyle:
    """From the tokenizer's files that a trainer has saved beside a LoRA, if there are any."""
    config = read_configs(folder).get(TOKENIZER_CONFIG, {})
    templates = config.get("chat_template") or {}
    if isinstance(templates, str):
        templates = {"default": templates}
    if isinstance(templates, list):
        templates = {entry["name"]: entry["template"] for entry in templates}
    for file in folder.glob("additional_chat_templates/*.jinja"):
        templates[file.stem] = read_chat_template(file)
    if (folder / "chat_template.jinja").is_file():
        templates["default"] = read_chat_template(folder / "chat_template.jinja")
    eos_token = config.get("eos_token") or ""
    if isinstance(eos_token, dict):
        eos_token = eos_token.get("content", "")
    return ChatStyle(templates, eos_token)
