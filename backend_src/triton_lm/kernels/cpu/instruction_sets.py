"""The instruction sets for which the kernels can be compiled, and the choice among them."""

from typing import NamedTuple

import torch


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # as torch names them
    panel: int  # outputs whose weights lie together; PANEL in tile.h

    @property
    def flags(self) -> list[str]:
        """For gcc."""
        return ["-m" + name.replace("_", "").replace("fma3", "fma") for name in self.features]

    @property
    def has_bf16(self) -> bool:
        return "avx512_bf16" in self.features


_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
_VNNI = (*_AVX512, "avx512_vnni")
INSTRUCTION_SETS = (  # the fastest first
    # Intel's bf16 product is reported to be slower than its fp32 one. Asking for SSE4a, which
    # only AMD has, keeps Intel out of this set.
    InstructionSet("AVX-512 with VNNI and bf16", (*_VNNI, "avx512_bf16", "sse4a"), 32),
    InstructionSet("AVX-512 with VNNI", _VNNI, 32),
    InstructionSet("AVX-512", _AVX512, 32),
    InstructionSet("AVX2", _AVX2, 16),
)


def usable() -> list[InstructionSet]:
    """Those of this CPU. Like torch's own kernels, they obey ATEN_CPU_CAPABILITY."""
    widest = {"AVX2": 16, "AVX512": 32}.get(torch.backends.cpu.get_cpu_capability(), 0)
    present = torch.cpu.get_capabilities()
    narrow_enough = (candidate for candidate in INSTRUCTION_SETS if candidate.panel <= widest)
    return [candidate for candidate in narrow_enough if all(map(present.get, candidate.features))]
