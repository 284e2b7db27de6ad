"""The precisions, and how weights get into them: rounded at load, or read as they are stored."""
