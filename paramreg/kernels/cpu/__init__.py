"""The ``numba`` backend: kernels are written in LLVM IR and run on torch's threads.

``writer`` builds a kernel's function around a ``task.Task``, which holds its pointers and running
totals. Most elements go through the explicit vectors of ``vector_path``, which handles *ordinary*
blocks: those without NaN, infinity, denormal numbers or unexpected signs. Other blocks, and any
that do not fill whole vectors, go through the scalar loops of ``general_path``.
"""
