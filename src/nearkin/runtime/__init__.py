"""Compile kernels, cache their machine code, and run blocks of work on threads."""
