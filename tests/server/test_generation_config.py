"""A checkpoint's generation config, through Triton."""

import numpy as np

from tests.engine.test_generation_config import SUMMARIZER, generate
from tests.support.reference import Reference
from tests.support.server import build, serving
from tests.support.tiny import save_tiny


def test_default_beams_reach_every_native_route(tmp_path):
    config = SUMMARIZER | {"num_return_sequences": 2}
    checkpoint = save_tiny(tmp_path / "bart", "bart", generation=config)
    build(repository := tmp_path / "repository", checkpoint, "--kv-cache-memory", "16MiB")
    reference, prompts = Reference(checkpoint), ["the Work", "You may"]
    with serving(repository, forked=True) as server:

        def rows(**inputs):
            texts = np.array(prompts, object)[:, None]
            reply = server.infer("bart-unary", text_input=texts, **inputs)
            return [[ids[ids >= 0].tolist() for ids in row] for row in reply["output_ids"]]

        def expected(**settings):
            reference.model.generation_config.update(**settings)
            return [generate(reference, prompt) for prompt in prompts]

        by_default = expected()
        assert rows() == by_default
        reply = server.generate("bart", text_input=prompts[0])
        assert reply["text_output"] == [reference.decode(ids) for ids in by_default[0]]
        own = {
            "no_repeat_ngram_size": np.ones((2, 1), np.int32),
            "early_stopping": np.zeros((2, 1), bool),
        }
        assert rows(**own) == expected(no_repeat_ngram_size=1, early_stopping=False) != by_default
        chunks = server.stream("bart", text_input=prompts[0], stream=True)
        streamed = [token for chunk in chunks for token in chunk["output_ids"][0, 0].tolist()]
        greedy = expected(no_repeat_ngram_size=3, num_beams=1, num_return_sequences=1)
        assert [streamed] == greedy[0]
