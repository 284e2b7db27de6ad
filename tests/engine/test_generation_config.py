"""A request that sets nothing gets what `generate` gives with the checkpoint's config."""

import json
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import GenerationConfig

from tests.engine.test_loop import ids
from tests.support.reference import Reference
from tests.support.steps import Delayed
from tests.support.tiny import CONTEXT, VOCAB, byte_level_tokenizer, save_tiny
from triton_lm.api.errors import RequestError, SetupError
from triton_lm.api.request import WHOLE_CONFIG, Request
from triton_lm.api.settings import Settings
from triton_lm.frontend.engine import Engine, complete, open_engine
from triton_lm.frontend.input_processor import InputProcessor

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length constraints")

PROMPTS = [[7], [30, 31, 32, 33] * 3, list(range(100, 109))]
EOS = 2
BASE = {"eos_token_id": EOS, "pad_token_id": 0, "decoder_start_token_id": 2, "max_new_tokens": 12}


def favouring(*pairs):
    """A random model neither ends nor repeats itself unless it is made to."""
    return {"sequence_bias": [[list(tokens), float(bias)] for tokens, bias in pairs]}


ENDS = favouring(([EOS], 50))
MAY_END = favouring(([EOS], 3.5))
LOOPS = favouring(([30], 30), ([30, 31], 40), ([31, 32], 40))
BEAMS = {"num_beams": 3, "num_return_sequences": 3}
SUMMARIZER = MAY_END | {  # facebook/bart-large-cnn's settings, with shorter lengths
    "num_beams": 4,
    "length_penalty": 2.0,
    "early_stopping": True,
    "no_repeat_ngram_size": 3,
    "max_new_tokens": None,
    "max_length": 24,
    "min_length": 15,
    "forced_bos_token_id": 1,
    "forced_eos_token_id": EOS,
}


class Served:
    """An engine, with drafts and overlap, and plain transformers. Both take any config."""

    def __init__(self, checkpoint, stack):
        settings = Settings(checkpoint, precision="fp32", kv_cache_memory="64MiB", overlap="on")
        self.engine = stack.enter_context(open_engine(settings))
        self.engine.core.executor = Delayed(self.engine.core.executor)
        self.reference = Reference(checkpoint)

    def outputs(self, config, prompts=PROMPTS, **asked):
        two_stacks = self.reference.two_stacks
        tokenizer = byte_level_tokenizer()
        inputs = InputProcessor(tokenizer, BASE | config, VOCAB, CONTEXT, two_stacks)
        self.engine = Engine(inputs, self.engine.core)
        rows = [{"text_input" if isinstance(p, str) else "input_ids": p} for p in prompts]
        requests = [Request.of({"inherits": WHOLE_CONFIG, **row, **asked}) for row in rows]
        outputs = complete(self.engine, requests)
        assert self.engine.core.scheduler.cache.blocks.in_use == 0
        return outputs

    def ours(self, config, prompts=PROMPTS, **asked):
        return ids(self.outputs(config, prompts, **asked))

    def theirs(self, config, prompts=PROMPTS):
        self.reference.model.generation_config = GenerationConfig(**BASE | config)
        return [generate(self.reference, prompt) for prompt in prompts]


def generate(reference, prompt):
    """Each sequence's new ids, with no settings but the model's own, and without padding."""
    prompt = torch.tensor([reference.encode(prompt)])
    rows = reference.model.generate(
        prompt, attention_mask=torch.ones_like(prompt), tokenizer=reference.tokenizer
    )
    rows = rows[:, 1 if reference.two_stacks else prompt.shape[1] :].tolist()
    return [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda kind: Served(save_tiny(tmp_path_factory.mktemp(kind), kind), stack))


@pytest.fixture(params=["llama", "bart"])
def served(request, models):
    return models(request.param)


@pytest.mark.parametrize(
    ("others", "setting"),
    [
        ({"max_length": 30}, {"max_new_tokens": None}),
        (ENDS, {"min_length": 11}),
        (ENDS | {"min_length": 11}, {"min_new_tokens": 3}),
        (ENDS, {"min_new_tokens": 99}),
        (ENDS | {"min_new_tokens": 3}, {"eos_token_id": [9, 8], "bad_words_ids": [[EOS]]}),
        ({}, {"forced_bos_token_id": 1}),
        ({"repetition_penalty": 1.5}, {"forced_eos_token_id": EOS}),
        (LOOPS, {"no_repeat_ngram_size": 1}),
        (LOOPS, {"no_repeat_ngram_size": 3}),
        (LOOPS | BEAMS, {"no_repeat_ngram_size": 2}),
        (LOOPS, {"encoder_no_repeat_ngram_size": 3}),
        (LOOPS, {"begin_suppress_tokens": [30]}),
        (LOOPS | {"forced_bos_token_id": 1}, {"begin_suppress_tokens": [30]}),
        ({}, LOOPS),
        ({}, {"num_beams": 3}),
        (MAY_END | BEAMS, {"length_penalty": 3.0}),
        (MAY_END | BEAMS | {"length_penalty": 2.0}, {"early_stopping": True}),
        (MAY_END | BEAMS | {"length_penalty": 2.0}, {"early_stopping": "never"}),
        (LOOPS | BEAMS | {"no_repeat_ngram_size": 2}, {"renormalize_logits": True}),
        ({}, SUMMARIZER),
        (SUMMARIZER, {"min_length": 99, "num_return_sequences": 4}),
    ],
    ids=" ".join,
)
def test_each_setting_changes_the_answer_as_it_does_in_transformers(models, others, setting):
    changed = []
    for served in map(models, ["llama", "bart"]):
        expected = served.theirs(others | setting)
        assert served.ours(others | setting) == expected
        changed.append(served.ours(others) != expected)
    assert any(changed)


def test_a_configs_bad_words_cannot_ban_its_eos(served):
    config = ENDS | {"bad_words_ids": [[EOS]]}
    assert served.ours(config) == served.theirs(config) == [[[EOS]]] * 3


def test_a_forced_eos_ends_the_text_for_its_length(served):
    config = {"forced_eos_token_id": EOS, "min_new_tokens": 12}
    ((cut,),) = served.outputs(config, [[7]])
    ((whole,),) = served.outputs(config | ENDS, [[7]], min_tokens=3)
    assert (cut.tokens[-1].id, cut.finish_reason) == (EOS, "length")
    assert (whole.tokens[-1].id, whole.finish_reason) == (EOS, "stop")


def test_stop_strings_end_the_text_unless_the_request_has_its_own(models):
    served = models("llama")
    the, work = (served.reference.encode(word)[0] for word in (" the", " Work"))
    endless = favouring(([the], 30), ([the, the, the, work], 60))
    config = endless | {"stop_strings": ["the Wo"]}
    assert served.ours(config, [[7]]) == served.theirs(config, [[7]]) == [[[the, the, the, work]]]
    assert served.ours(config, [[7]], stop_words=["other"]) == served.theirs(endless, [[7]])


def test_drafts_are_checked_against_the_rules(models):
    served = models("llama")
    config = LOOPS | {"no_repeat_ngram_size": 7, "max_new_tokens": 60, "forced_eos_token_id": EOS}
    speculation = served.engine.core.speculation
    proposed, accepted = speculation.proposed, speculation.accepted
    for prompt in PROMPTS:
        assert served.ours(config, [prompt]) == served.theirs(config, [prompt])
    assert 0 < speculation.accepted - accepted < speculation.proposed - proposed


def test_rules_that_need_only_a_position_keep_the_overlap(models):
    served = models("bart")
    config = ENDS | {"min_length": 99, "forced_bos_token_id": 1, "forced_eos_token_id": EOS}
    before = served.engine.core.executor.overlapped
    assert served.ours(config) == served.theirs(config)
    assert served.engine.core.executor.overlapped - before >= 10


@pytest.mark.parametrize(
    ("asked", "in_transformers"),
    [
        ({"max_tokens": 5}, {"max_new_tokens": 5}),
        ({"max_tokens": 1}, {"max_new_tokens": 1}),
        ({"min_tokens": 0}, {"min_length": 0}),
        ({"beam_width": 1}, {"num_beams": 1}),
        ({"beam_width": 2}, {"num_beams": 2, "num_return_sequences": 2}),
        ({"num_return_sequences": 2}, {"num_return_sequences": 2}),
        ({"num_return_sequences": 5}, {"num_return_sequences": 5, "num_beams": 5}),
        ({"length_penalty": -1, "early_stopping": "never"},) * 2,
        ({"no_repeat_ngram_size": 1},) * 2,
        ({"temperature": 0}, {}),
        ({"stream": True}, {"num_beams": 1}),
        ({"temperature": 0.001, "top_p": 1e-9}, {"num_beams": 1}),
    ],
    ids=" ".join,
)
def test_a_requests_own_values_win(served, asked, in_transformers):
    expected = served.theirs(SUMMARIZER | in_transformers, PROMPTS[1:2])
    assert served.ours(SUMMARIZER, PROMPTS[1:2], **asked) == expected


def test_no_default_makes_a_valid_request_fail(served):
    config = SUMMARIZER | {"no_repeat_ngram_size": 1, "stop_strings": "a", "max_length": 9999}
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a{3}"}
    assert served.outputs(config, ["the"], **guide)[0][0].text == "aaa"
    for count, max_tokens in ((3, 1), (3, 2), (33, 2)):
        (row,) = served.outputs(config, ["the"], num_return_sequences=count, max_tokens=max_tokens)
        assert [len(output.tokens) for output in row] == [max_tokens] * count
    ((endless,),) = served.ours({"max_new_tokens": 9999}, [[7] * 100], ignore_eos=True)
    assert len(endless) == CONTEXT - (1 if served.reference.two_stacks else 100)
    ((long,),) = served.ours(SUMMARIZER, [[7]], min_tokens=30)
    assert (len(long), EOS in long) == (30, False)


def test_no_default_makes_healing_scoring_or_a_long_prompt_fail(models):
    served = models("llama")
    config = SUMMARIZER | {"no_repeat_ngram_size": 1}
    text = "the Licen the Licen"
    ((healed,),) = served.outputs(config, [text], token_healing=True)
    kept = served.reference.encode(text)[: healed.num_input_tokens]
    assert served.reference.decode(kept + ids([[healed]])[0][0]).startswith(text)
    for asked in ({"max_tokens": 0}, {"return_prompt_log_probs": True}):
        ((scored,),) = served.outputs(config, PROMPTS[2:], **asked)
        assert [token.id for token in scored.prompt] == PROMPTS[2]
    ((past_max_length,),) = served.ours(config, [[7] * 120], ignore_eos=True)
    assert len(past_max_length) == CONTEXT - 120


def test_beam_settings_are_refused_where_the_default_beams_give_way(served):
    with pytest.raises(RequestError, match="early_stopping: must be false without beam search"):
        served.ours(SUMMARIZER, stream=True, early_stopping=True)


def test_the_load_reads_an_old_checkpoints_settings_from_its_model_config(tmp_path, start_engine):
    checkpoint = Path(save_tiny(tmp_path))
    (checkpoint / "generation_config.json").unlink()
    file = checkpoint / "config.json"
    config = json.loads(file.read_text()) | {"num_beams": 3, "max_length": 15}
    file.write_text(json.dumps(config))
    expected = generate(Reference(checkpoint), PROMPTS[2])
    assert len(expected[0]) == 6

    file.write_text(json.dumps(config | {"guidance_scale": 2.0}))
    with pytest.raises(SetupError, match=r"sets guidance_scale 2\.0"):
        start_engine(checkpoint)
    engine = start_engine(checkpoint, drop_generation_settings="guidance_scale")
    assert ids(complete(engine, [Request(input_ids=PROMPTS[2], inherits=WHOLE_CONFIG)])) == [
        expected
    ]
