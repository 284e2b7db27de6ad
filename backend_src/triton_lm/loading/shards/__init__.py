"""One rank's part of a model that tensor parallelism splits, by transformers' own plans."""
