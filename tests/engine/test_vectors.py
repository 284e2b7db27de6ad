"""`input_embeddings` and `return_hidden_states`, beside plain transformers."""

import numpy as np
import pytest
import torch

from tests.support.reference import Reference
from tests.support.tiny import save_tiny
from tests.support.vectors import ask, random_vectors, require_stock
from tests.support.vision import picture, question, save_vision, vision_reference
from triton_lm.api.errors import RequestError
from triton_lm.api.request import Request
from triton_lm.frontend import vectors
from triton_lm.frontend.engine import complete


def test_both_survive_chunks_drafts_overlap_and_preemption(tiny, start_engine):
    engine = start_engine(tiny, kv_cache_memory="64KiB", max_batch_tokens=24, overlap="on")
    model = Reference(tiny).model
    soft = random_vectors(model, 37)
    prompts = [[7, 8, 9] * 7, soft, [7, 8, 9] * 7, soft[:20], [11]]
    requests = [
        ask(prompts[0], max_tokens=30, logit_bias={7: 100}),
        ask(prompts[1], max_tokens=30, num_return_sequences=2, temperature=1, seed=1),
        ask(prompts[2], max_tokens=30, return_hidden_states=False),
        ask(prompts[3], max_tokens=0),
        ask(prompts[4], max_tokens=40, return_prompt_log_probs=True),
    ]
    for prompt, request, row in zip(prompts, requests, complete(engine, requests), strict=True):
        for output in row:
            assert len(output.tokens) == request.max_tokens
            assert bool(output.hidden_size) == request.return_hidden_states
            require_stock(model, prompt, output)
    assert engine.core.scheduler.preemptions

    # The ban ends each run of sevens, so some drafts are wrong.
    rejecting = ask(prompts[0], max_tokens=40, logit_bias={7: 100}, bad_sequences=((7,) * 9,))
    ((output,),) = complete(engine, [rejecting])
    require_stock(model, prompts[0], output)
    assert 0 < engine.core.speculation.accepted < engine.core.speculation.proposed


@pytest.mark.filterwarnings("ignore:Passing .* with `inputs_embeds`")
def test_a_stream_a_stop_a_shared_prefix_and_penalties(tiny, start_engine):
    engine = start_engine(tiny)
    model = Reference(tiny).model
    soft = random_vectors(model, 40)
    ((whole,),) = complete(engine, [ask(soft, max_tokens=12)])
    stop = tuple(token.id for token in whole.tokens[4:6])
    generation = engine.add(ask(soft, max_tokens=12, stream=True, stop_sequences=(stop,)))
    updates = []
    while engine.core.busy:
        updates += [generation.take() for _ in engine.step()]
    joined = updates[0]
    for update in updates[1:]:
        joined = update.after(joined)
    assert (len(updates), joined.grid[0][0].finish_reason) == (6, "stop")
    require_stock(model, soft, joined.grid[0][0])

    other = np.concatenate([soft[:20], random_vectors(model, 20, seed=1)])
    for prompt, num_cached in ((soft, 32), (other, 16)):
        ((output,),) = complete(engine, [ask(prompt, return_hidden_states=False)])
        assert output.num_cached_tokens == num_cached
        require_stock(model, prompt, output)

    # The prompt's stand-in, token 0, is neither penalized nor banned.
    for settings in ({"repetition_penalty": 100.0}, {"no_repeat_ngram_size": 1}):
        ((output,),) = complete(engine, [ask(soft, logit_bias={0: 30}, **settings)])
        expected = model.generate(
            inputs_embeds=torch.from_numpy(soft)[None],
            max_new_tokens=5,
            sequence_bias={(0,): 30.0},
            eos_token_id=None,
            **settings,
        )
        assert [token.id for token in output.tokens] == expected[0].tolist()


def test_refusals_name_their_field(tiny, start_engine, monkeypatch):
    engine = start_engine(tiny)
    model = Reference(tiny).model
    soft = random_vectors(model, 20)
    monkeypatch.setattr(vectors, "MAX_HIDDEN_BYTES", 30 * soft[0].nbytes)
    for prompt, settings, words in (
        (soft[:, :8], {}, "input_embeddings: its vectors have 8 values"),
        (np.full_like(soft, np.inf), {}, "input_embeddings: has a NaN or an infinity in token 0"),
        (soft[:0], {}, "input_embeddings: must have at least one"),
        (soft, {"return_prompt_log_probs": True}, "return_prompt_log_probs: needs a prompt of"),
        (soft, {"exclude_input_in_output": False}, "exclude_input_in_output: needs a prompt of"),
        (soft, {"beam_width": 2}, "return_hidden_states: cannot be"),
        (soft, {"max_tokens": 12}, "return_hidden_states: 1 sequences of up to 31 tokens"),
    ):
        with pytest.raises(RequestError, match=words):
            engine.add(ask(prompt, **settings))
    monkeypatch.setattr(vectors, "MAX_QUEUED_EMBEDDING_BYTES", 2 * soft.nbytes)
    queue = vectors.QueuedEmbeddings()
    with queue.holding([ask(soft)]), pytest.raises(RequestError, match="the queue is full"):
        queue.holding([ask(soft)] * 2).__enter__()
    with queue.holding([ask(soft)] * 2):  # the first has given its room back
        pass
    half = engine.core.executor.info.vectors._replace(largest_value=65504)
    with pytest.raises(RequestError, match=r"input_embeddings: .* precision ends at 65504"):
        vectors.stand_in_prompt(ask(soft - 7e4).input_embeddings, half)


def test_a_model_that_scales_only_the_embeddings_of_ids_takes_no_vectors(tmp_path, start_engine):
    checkpoint = save_tiny(tmp_path, "falcon_h1", mamba_d_ssm=128, embedding_multiplier=3.0)
    engine = start_engine(checkpoint, max_batch_tokens=8, eager=True)
    model = Reference(checkpoint).model
    with pytest.raises(RequestError, match="input_embeddings: this model takes none"):
        engine.add(ask(random_vectors(model, 4)))
    ((output,),) = complete(engine, [ask(range(20, 40))])
    require_stock(model, range(20, 40), output)


def test_a_step_with_both_an_image_of_deep_vectors_and_a_prompt_of_vectors(tmp_path, start_engine):
    checkpoint = save_vision(tmp_path, "qwen3_vl")
    engine = start_engine(checkpoint, eager=True)
    stock = vision_reference(checkpoint)
    soft = random_vectors(stock.model, 20)
    messages, images = question("What?"), (picture(1),)
    seeing = Request(messages=messages, images=images, max_tokens=0, return_hidden_states=True)
    generations = [engine.add(request) for request in (ask(soft), seeing)]
    while engine.core.images:
        engine.core.images.advance(has_steps=False)
    assert len(engine.step()) == 1  # the image's request ends in the first step
    assert engine.core.scheduler.running[0].num_generated == 1
    complete(engine, [])
    of_vectors, of_image = (generation.take().grid[0][0] for generation in generations)
    require_stock(stock.model, soft, of_vectors)
    with torch.no_grad():
        expected = stock.model(**stock.inputs(messages, images), output_hidden_states=True)
    states = np.frombuffer(of_image.hidden_states, np.float32)
    np.testing.assert_allclose(states, expected.hidden_states[-1].flatten(), atol=2e-3)
