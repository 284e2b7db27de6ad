"""The routes of the models that do not generate: embeddings, reranking and classifying."""
