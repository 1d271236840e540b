"""JIT decorators, the disk cache, threads, the BLAS limit, the SIMD type and the memory check."""
