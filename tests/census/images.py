"""The census of models that take images."""

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tests.census.outcomes import (
    ALONE,
    BATCHED,
    ONE_IMAGE,
    REFUSED,
    TEXT_ONLY,
    UNBUILT,
    WRONG,
    error_of,
    outcome_of,
)
from tests.census.shapes import shapes_for
from tests.census.vision_guesses import guess, text_type_of
from tests.support.vision import (
    FAMILIES,
    VisionReference,
    picture,
    question,
    save_random,
    save_vision,
)
from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import complete, open_engine

TITLE = "Outcome for images"
NAMES = list(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
OUTCOMES = (BATCHED, ONE_IMAGE, ALONE, TEXT_ONLY, REFUSED, UNBUILT, WRONG)
# Messages, and their images.
CHATS = [
    (
        question("What differs between these two?", 2),
        (picture(0, (112, 84)), picture(1, (60, 150))),
    ),
    ([{"role": "user", "content": "Who may copy this work, and on what terms?"}], ()),
    (question("What is this?"), (picture(2, (96, 96)),)),
]


def build(name, folder):
    """Save the first guess at a checkpoint that the stock model and processor can run."""
    if name in FAMILIES:
        return VisionReference(save_vision(folder, name))
    problems = []
    for shape in shapes_for(text_type_of(name)):
        try:
            save_random(folder, *guess(name, shape))
            return _checked(VisionReference(folder))
        except Exception as error:
            problems.append(error)
    raise problems[0]


def _checked(reference):
    messages, images = CHATS[0]
    log_probs = reference.log_probs(messages, images, new=[7])[-1]
    if not log_probs.isfinite().any():
        raise ValueError("its logits are not finite")
    if log_probs.allclose(reference.log_probs(messages, images[::-1], new=[7])[-1]):
        raise ValueError("the pictures do not change its logits")
    return reference


def examine(folder, reference):
    """The outcome, and the reason for it."""
    settings = Settings(checkpoint=folder, precision="fp32", max_batch_tokens=48, max_sequences=4)
    chats = CHATS
    with open_engine(settings) as engine:
        executor = engine.core.executor
        if executor.info.no_images:
            return TEXT_ONLY, executor.info.no_images
        try:
            rows = _answer(engine, chats)
        except RequestError as error:
            if "this model's limit is 1" not in str(error):
                raise
            chats = CHATS[1:]
            rows = _answer(engine, chats)
    errors = []
    for chat, (output,) in zip(chats, rows, strict=True):
        length = len(reference.prompt_ids(*chat))
        if output.num_input_tokens != length:
            return WRONG, f"a prompt has {output.num_input_tokens} tokens, and should have {length}"
        new = [token.id for token in output.tokens]
        errors.append(error_of(output, reference.log_probs(*chat, new[:-1])))
    outcome, reason = outcome_of(executor, errors)
    return ONE_IMAGE if outcome == BATCHED and chats != CHATS else outcome, reason


def _answer(engine, chats):
    settings = {"max_tokens": 8, "ignore_eos": True, "return_log_probs": True}
    requests = [Request(messages=tuple(chat), images=files, **settings) for chat, files in chats]
    return complete(engine, requests)
