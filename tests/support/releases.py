"""The stamps that earlier releases wrote, kept as tests/releases/COMMIT.tar.xz.

Each release's own `triton-lm` ran these, on a checkpoint from `save_tiny` and a LoRA from
`save_lora`. FLAGS is `--bundle --precision fp32 --kv-cache-memory 8MiB --max-queue 7 --eager`.

    both     build distilbert/distilgpt2 --no-streaming
    14ce080  build tiny --name first FLAGS --clients fauxpilot,tensorrt-llm
    dea3ff3  build tiny --name second FLAGS --clients fastertransformer,vllm
                 --lora sql=sql --chat-template chat.jinja
             build tiny --name second --clients fauxpilot,tensorrt-llm --output more

chat.jinja holds `The {{ messages[0].content }}`. The three client models in `more` joined the
others as more.NAME. The bundled weights were deleted, and the repository was packed with

    tar --sort=name --owner=0 --group=0 --numeric-owner --mtime=@0 -c * | xz -9e
"""

import shutil
import tarfile

from tests.support.tiny import ROOT

ENGINES = {"14ce080": "first", "dea3ff3": "second"}  # the models that have bundled weights


def unpack(release, repository, checkpoint=None, lora=None, models=None):
    """The release's stamps, or those named, with `checkpoint` and `lora` as their bundles."""
    with tarfile.open(ROOT / f"tests/releases/{release}.tar.xz") as archive:
        members = [file for file in archive if not models or file.name.split("/")[0] in models]
        archive.extractall(repository, members, filter="data")
    version = repository / ENGINES[release] / "1"
    if checkpoint:
        shutil.copytree(checkpoint, version / "checkpoint")
    if lora and release == "dea3ff3":
        shutil.copytree(lora.source, version / "loras/sql")
    return repository
