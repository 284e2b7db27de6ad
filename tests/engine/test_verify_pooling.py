"""`verify` on the models that pool, and the recipes that only a whole run can check."""

import numpy as np
import pytest
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModelForSequenceClassification

from tests.support.pooling import PROMPTS, embeddings, save_embedder, save_plain
from tests.support.server import build
from triton_lm.api.pooling import PoolingRequest
from triton_lm.api.settings import Settings
from triton_lm.cli.main import main
from triton_lm.executor.pooling import pooler
from triton_lm.frontend.pooling_engine import open_pooler


def test_a_recipe_with_every_step_is_verified_and_a_wrong_pooling_is_not(
    tmp_path, monkeypatch, capsys
):
    folder = tmp_path / "all"
    pooling = Pooling(64, Pooling.POOLING_MODES, include_prompt=False)
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 20}
    save_embedder(folder, "bert", pooling, Dense(6 * 64, 32), Normalize(), **options)
    with open_pooler(Settings(str(folder), task="embed", precision="fp32", eager=True)) as model:
        (result,) = model.run([PoolingRequest(text_input="the work")])
    np.testing.assert_allclose(result.values, embeddings(folder, ["the work"])[0], atol=1e-5)

    build(tmp_path / "out", folder, "--eager", "--bundle", "--verify")
    assert "verified: within the bounds of fp32" in capsys.readouterr().out
    monkeypatch.setitem(pooler._ROWS, "cls", pooler.last_rows)
    assert main(["verify", str(tmp_path / "out/all")]) == 1
    assert "diverge by more than fp32 explains" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}", "verified: within"),
        ("{{ messages[0].content }}", "with the roles query and document"),
    ],
)
def test_a_rerankers_chat_template_must_show_both_texts(tmp_path, capsys, template, said):
    folder = save_plain(tmp_path / "m", "bert", AutoModelForSequenceClassification, num_labels=1)
    (tmp_path / "m/chat_template.jinja").write_text(template)
    main(["build", folder, "--eager", "--verify", "--output", str(tmp_path / "out")])
    assert said in "".join(capsys.readouterr())
