"""The question about an image that `verify` asks of the engine, and then of plain transformers."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw

from ..api.errors import RequestError, SetupError
from ..api.output import Output
from ..api.request import Request
from ..executor.interface import ExecutorInfo
from ..frontend.engine import Engine
from ..images.processor import stock_processor
from .comparison import Report, report_on

_QUESTION = "\nThe shapes in this picture, and their colours, are"
_NEW_TOKENS = 64  # enough that one near tie does not break fp32's bound on agreement


class ImageAnswer(NamedTuple):
    info: ExecutorInfo
    inputs: Any  # the stock model's arguments, as the stock processor makes them
    output: Output

    @torch.no_grad()
    def compare(self, model: Any) -> Report:
        """Only `generate` knows how a model goes on after an image. It is held to our tokens."""
        ours = [token.id for token in self.output.tokens]
        length = self.inputs["input_ids"].shape[1]
        steps = model.generate(
            **self.inputs,
            max_new_tokens=len(ours),
            do_sample=False,
            num_beams=1,
            eos_token_id=None,
            prefix_allowed_tokens_fn=lambda _, ids: [ours[len(ids) - length]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return report_on(self.info, [self.output], [torch.cat(steps.logits)], self.output.text)


def ask_about_image(engine: Engine, folder: Path, trust_remote_code: bool) -> ImageAnswer | str:
    """Or why the question was refused, as by a short context. "" if the model takes no images."""
    info = engine.core.executor.info
    if info.no_images:
        return ""
    processor = stock_processor(folder, None, trust_remote_code)
    prompt = f"{processor.image_token}{_QUESTION}"  # a checkpoint need not have a chat template
    picture = _picture()
    file = io.BytesIO()
    picture.save(file, "PNG")
    request = Request(
        text_input=prompt,
        images=(file.getvalue(),),
        max_tokens=_NEW_TOKENS,
        ignore_eos=True,
        temperature=0,
        num_top_log_probs=1,
    )
    try:
        generation = engine.add(request)
    except RequestError as error:
        return str(error)
    while engine.core.busy:
        engine.step()
    try:
        ((output,),) = generation.take().grid
    except RequestError as error:
        raise SetupError(f"with an image, {error}") from None
    return ImageAnswer(
        info, processor(text=[prompt], images=[picture], return_tensors="pt"), output
    )


def _picture() -> Image.Image:
    """It is narrow, which makes the fewest tiles."""
    picture = Image.new("RGB", (448, 112), "white")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((24, 8, 120, 104), "red")
    draw.rectangle((176, 8, 272, 104), "green")
    draw.polygon([(328, 104), (376, 8), (424, 104)], "blue")
    return picture
