"""Names a prefix by hashes: one for each full block, of all the tokens up to that block's end."""

from array import array
from collections.abc import Iterator
from hashlib import blake2b

from ...kernels.blocks import BLOCK_SIZE
from ..sequence import Sequence


def prefix_hashes(sequence: Sequence, num_tokens: int) -> Iterator[bytes]:
    """For the full blocks among its first tokens. Each is computed only when it is asked for."""
    hashes: list[bytes] = []
    for _ in range(num_tokens // BLOCK_SIZE):
        hashes.append(next_hash(sequence, hashes))
        yield hashes[-1]


def next_hash(sequence: Sequence, hashes: list[bytes]) -> bytes:
    """Chained, so it names the whole prefix; cryptographic, so no client can forge another's."""
    start = len(hashes) * BLOCK_SIZE
    previous = hashes[-1] if hashes else blake2b(b"salt:" + sequence.salt, digest_size=16).digest()
    tokens = array("i", sequence.tokens[start : start + BLOCK_SIZE])
    embedded = sequence.request.embedded
    images = embedded.digest_in(len(hashes)) if embedded else b""  # their tokens all look alike
    return blake2b(previous + tokens.tobytes() + images, digest_size=16).digest()
