"""Our own modules, which stand in a transformers model where its modules stood."""
