"""Native kernels for x86 CPUs. They take and give fp32, with weights and caches of any width."""
