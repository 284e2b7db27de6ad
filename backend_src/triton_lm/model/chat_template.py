"""Reads the file of the setting `chat_template`."""

from pathlib import Path

from ..api.errors import SetupError, first_line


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
