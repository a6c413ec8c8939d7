"""SIMD building blocks for kernels: vector types, vector math, and the tile micro-kernels of each CPU target."""
