"""A repository with a tiny model of each kind."""

from functools import partial

from tests.engine.test_architectures import HYBRID
from tests.support.agent import TEMPLATE, save_agent
from tests.support.loras import save_lora
from tests.support.pooling import save_pooling
from tests.support.server import build
from tests.support.tiny import save_tiny
from tests.support.vision import save_vision

STAMPED_LORAS = ("a", "b")
FOLDER_LORAS = tuple(f"folder-{number}" for number in range(6))
SLOTS = 4
CONTEXT = 4096  # so that a request which is to be cancelled does not end first
_CHAT = "{% for message in messages %}{{ message.content }}{% endfor %}"
_GRAPH = """
platform: "ensemble"
max_batch_size: 8
input { name: "text_input" data_type: TYPE_STRING dims: [1] }
input { name: "max_tokens" data_type: TYPE_INT32 dims: [1] }
input { name: "cache_salt" data_type: TYPE_STRING dims: [1] }
output { name: "text_output" data_type: TYPE_STRING dims: [-1] }
ensemble_scheduling { step {
  model_name: "plain-unary" model_version: -1
  input_map { key: "text_input" value: "text_input" }
  input_map { key: "max_tokens" value: "max_tokens" }
  input_map { key: "cache_salt" value: "cache_salt" }
  output_map { key: "text_output" value: "text_output" }
} }
"""


def stamp_all(repository):
    """Returns, for each model with an engine, a function that stamps it again."""
    folder = repository.parent
    long = {"max_position_embeddings": CONTEXT}
    plain = save_tiny(folder / "plain", **long)
    loras = [f"--lora={name}={save_lora(plain, folder / name).source}" for name in STAMPED_LORAS]
    for name in FOLDER_LORAS:
        save_lora(plain, folder / "loras" / name)
    loras += [f"--lora-folder={folder / 'loras'}", f"--lora-slots={SLOTS}"]
    template = folder / "chat.jinja"
    template.write_text(_CHAT)
    cache = "--kv-cache-memory=8MiB"
    chat = (cache, f"--chat-template={template}")
    arguments = {
        "plain": (plain, *chat, *loras),
        "drafted": (plain, *chat, f"--draft-model={plain}"),
        "hybrid": (save_tiny(folder / "hybrid", "lfm2", **HYBRID["lfm2"], **long), *chat),
        "seq2seq": (save_tiny(folder / "t5", "t5", decoder_start_token_id=0), cache),
        "vision": (save_vision(folder / "vision", "qwen3_vl"), cache),
        "agent": (save_agent(folder / "agent"), cache, f"--chat-template={TEMPLATE}"),
        "embedder": (save_pooling(folder / "embedder", "bert"),),
        "reranker": (save_pooling(folder / "reranker", "cross-encoder"),),
        "classifier": (save_pooling(folder / "classifier", "classifier"),),
    }
    stamps = {
        name: partial(build, repository, *flags, f"--name={name}", "--precision=fp32")
        for name, flags in arguments.items()
    }
    for stamp in stamps.values():
        stamp()
    (repository / "graph/1").mkdir(parents=True)
    (repository / "graph/config.pbtxt").write_text(_GRAPH)
    return stamps
