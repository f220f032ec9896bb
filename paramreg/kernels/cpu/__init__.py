"""The ``numba`` backend: kernels are written in LLVM IR and run on torch's threads.

``writer`` builds a kernel's function around a ``task.Task``, which holds its pointers and running
totals. Most elements go through the explicit vectors of ``vector_path``. The rest, which are blocks
that are not ordinary and the ends of odd rows, go through the scalar loops of ``general_path``.
"""
