"""The same operations under the same signatures: in plain torch, for CUDA, and for x86 CPUs."""
