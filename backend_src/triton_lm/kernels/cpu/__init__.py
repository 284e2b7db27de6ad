"""Native kernels for x86 CPUs. They compute in fp32, on weights and caches of any stored width."""
