"""Clients that embed or rerank. Each looks for the note among other passages, on real models."""

from tests.agents.programs import INSTALLED, SCRIPTS, Program

CHECKPOINTS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
QUESTION = "Will the weather be sunny this week?"
CLIENTS = ("cohere-v1", "cohere-v2", "langchain", "llama-index")


def tiktoken_cache():
    """LlamaIndex ships OpenAI's vocabularies, so neither LangChain nor the gateway downloads one."""
    (folder,) = INSTALLED.glob("venv/lib/*/site-packages/llama_index/core/_static/tiktoken_cache")
    return str(folder)


def programs(url):
    script = [INSTALLED / "venv/bin/python", SCRIPTS / "search.py"]
    environment = {"TIKTOKEN_CACHE_DIR": tiktoken_cache()}
    return {name: Program([*script, name, url], environment=environment) for name in CLIENTS}
