"""Prints the passage that answers a question. Arguments: the client, the URL and the question."""

import os
import sys
from pathlib import Path

client, url, question = sys.argv[1:]
key = os.environ["API_KEY"]
# More than one call to Triton takes.
passages = [f"Crate {number} holds café crème and 茶." for number in range(150)]
passages.insert(140, Path("note.txt").read_text())


def cohere_v1():
    import cohere

    reply = cohere.Client(key, base_url=url).rerank(
        query=question,
        documents=[{"text": text, "source": "disk"} for text in passages],
        top_n=1,
        return_documents=True,
    )
    (best,) = reply.results
    return best.document.text


def cohere_v2():
    import cohere

    reply = cohere.ClientV2(key, base_url=url).rerank(
        model="rerank-v3.5", query=question, documents=passages, max_tokens_per_doc=4096
    )
    return passages[reply.results[0].index]


def langchain():
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    as_ids = OpenAIEmbeddings(base_url=f"{url}/v1", api_key=key)
    as_texts = OpenAIEmbeddings(base_url=f"{url}/v1", api_key=key, check_embedding_ctx_length=False)
    pairs = zip(as_ids.embed_query(passages[0]), as_texts.embed_query(passages[0]), strict=True)
    assert all(abs(one - other) < 1e-5 for one, other in pairs)
    store = InMemoryVectorStore.from_texts([*passages, ""], as_ids)
    return store.similarity_search(question)[0].page_content


def llama_index():
    from llama_index.core import VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.embeddings.openai import OpenAIEmbedding
    from llama_index.postprocessor.cohere_rerank import CohereRerank

    embedder = OpenAIEmbedding(api_base=f"{url}/v1", api_key=key, max_retries=0)
    index = VectorStoreIndex([TextNode(text=text) for text in passages], embed_model=embedder)
    found = index.as_retriever(similarity_top_k=5).retrieve(question)
    reranker = CohereRerank(top_n=1, api_key=key, base_url=url)
    (best,) = reranker.postprocess_nodes(found[::-1], query_str=question)
    return best.text


print(globals()[client.replace("-", "_")]())
