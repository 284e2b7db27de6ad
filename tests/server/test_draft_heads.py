"""Both kinds of draft head on the real Triton, from bundles."""

import shutil

from tests.support.heads import PROMPTS, Eagle, Mtp, answers
from tests.support.server import build, serving
from tests.support.tiny import save_tiny


def test_trained_heads_are_bundled_and_accepted(tmp_path):
    sources, repository = tmp_path / "sources", tmp_path / "repository"
    own = Mtp(save_tiny(sources / "own", "qwen3")).train_on_answers().save("mtp.safetensors")
    eagle = Eagle(save_tiny(sources / "eagle"), layers=(0, 1, 1)).train_on_answers()
    flags = "--bundle", "--precision=fp32", "--kv-cache-memory=1MiB", "--max-batch-tokens=16"
    build(repository, own.checkpoint, *flags)
    draft = eagle.save(sources / "head", "speculators")
    build(repository, eagle.checkpoint, "--draft-model", draft, *flags)
    shutil.rmtree(sources)
    with serving(repository, forked=True) as server:
        for head in (own, eagle):
            name, expected = head.checkpoint.name, answers(head.checkpoint)[0][:8]
            ids = [*PROMPTS[0], *expected]
            trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
            assert len(set(trigrams)) == len(trigrams)  # so prompt lookup has nothing to draft
            reply = server.generate(name, input_ids=PROMPTS[0], max_tokens=8, ignore_eos=True)
            assert reply["output_ids"] == expected
            server.wait_until_idle(name)
            # The policy reads the clock, but it always tries a first draft.
            assert server.metric("accepted_draft_tokens_total", name) > 0
            assert server.metric("fallbacks", name) == 0
