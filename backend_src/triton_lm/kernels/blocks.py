"""The unit in which the KV cache is handed out."""

BLOCK_SIZE = 16  # tokens; the attention kernels are written for this size


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)
