"""The question about an image that `verify` asks of the engine, and then of plain transformers."""

import io
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

_QUESTION = "\nThe shapes in this picture, and their colours, are"


def prompt_for(processor: Any) -> str:
    """Plain text, since a checkpoint need not have a chat template."""
    return f"{processor.image_token}{_QUESTION}"


def picture_file() -> bytes:
    file = io.BytesIO()
    _picture().save(file, "PNG")
    return file.getvalue()


@torch.no_grad()
def stock_logits(model: Any, processor: Any, answer: list[int]) -> Tensor:
    """[len(answer), vocab]. Only `generate` knows how a model goes on after an image."""
    inputs = processor(text=[prompt_for(processor)], images=[_picture()], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    steps = model.generate(
        **inputs,
        max_new_tokens=len(answer),
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - length]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(steps.logits)


def _picture() -> Image.Image:
    """It is narrow, which makes the fewest tiles."""
    picture = Image.new("RGB", (448, 112), "white")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((24, 8, 120, 104), "red")
    draw.rectangle((176, 8, 272, 104), "green")
    draw.polygon([(328, 104), (376, 8), (424, 104)], "blue")
    return picture
