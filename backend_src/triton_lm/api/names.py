"""What a model or a LoRA may be called. Either name becomes that of a folder."""

import re

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
NAME_RULE = (
    "up to 128 letters, digits, dots, dashes and underscores, starting with a letter or digit"
)
