"""Fill-in-the-middle prompts: the text around an editor's cursor, in the model's own order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..api.errors import RequestError
from ..api.request import Request

# The tokens before the prefix, the suffix and the middle. With none for the middle, the suffix
# comes first, so that the model continues the prefix.
_LAYOUTS = (  # by the family that introduced each
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
    ("[PREFIX]", "[SUFFIX]"),  # Codestral
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# Models end a middle with these, and most generation configs do not list them.
_ENDINGS = (*_FILE_SEPARATORS, "<|fim_pad|>", "<fim_pad>", "\u2581<EOT>", "<|endoftext|>")


@dataclass
class Gap:
    """The tokens around a cursor."""

    prefix: list[int]
    suffix: list[int] = field(default_factory=list)
    line: list[int] = field(default_factory=list)  # follows the prefix, and the model continues it
    files: list[int] = field(default_factory=list)

    def size(self) -> int:
        return sum(map(len, vars(self).values()))

    def cut_to(self, room: int) -> None:
        """Keep what is nearest the cursor. The suffix gets at least a quarter of the room."""
        self.line = _last(self.line, room)
        room -= len(self.line)
        self.suffix = self.suffix[: max(room // 4, room - len(self.prefix))]
        self.prefix = _last(self.prefix, room - len(self.suffix))
        self.files = _last(self.files, room - len(self.suffix) - len(self.prefix))


class Infill:
    def __init__(self, token_ids: Mapping[str, int], encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        known = (layout for layout in _LAYOUTS if all(name in token_ids for name in layout))
        self._markers = [token_ids[name] for name in next(known, ())]
        self._file_separator = [token_ids[n] for n in _FILE_SEPARATORS if n in token_ids][:1]
        self.endings = [token_ids[name] for name in _ENDINGS if name in token_ids]
        self.num_markers = len(self._markers)
        self.has_middle = self.num_markers == 3

    def split(self, request: Request) -> Gap:
        prefix = request.text_input or ""
        line = request.line
        if not self._markers:
            if request.suffix.strip() or not request.infill:
                raise RequestError("suffix", "this checkpoint has no fill-in-the-middle tokens")
            gap = Gap(self._encode(prefix + line))  # at the end of a file, any model will do
        elif self.has_middle:
            gap = Gap(*map(self._encode, (prefix, request.suffix, line)))
        else:
            gap = Gap(self._encode(prefix + line), self._encode(request.suffix))
        for name, text in request.files:
            gap.files += self._file_separator + self._encode(f"{name}\n{text}\n")
        if request.files and self._file_separator:  # for the cursor's file, which has no name
            gap.files += self._file_separator + self._encode("\n")
        return gap

    def join(self, gap: Gap) -> list[int]:
        match self._markers:
            case [prefix, suffix, middle]:
                return [*gap.files, prefix, *gap.prefix, suffix, *gap.suffix, middle, *gap.line]
            case [prefix, suffix]:
                return [suffix, *gap.suffix, prefix, *gap.files, *gap.prefix]
        return gap.files + gap.prefix


def _last(ids: list[int], count: int) -> list[int]:
    return ids[max(0, len(ids) - count) :]
