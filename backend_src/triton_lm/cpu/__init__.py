"""Native kernels for fp32 arithmetic on x86 CPUs."""
