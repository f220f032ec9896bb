"""A simulated accelerator, ``sim``, for testing device code without a GPU.

Its tensors lie in host memory, but behave as a GPU's do. It refuses to mix them with CPU tensors,
has its own random state, streams, events and pinned memory, and counts what it holds and copies.

Registering a device changes torch for the whole process. So tests that use it have the mark
``sim`` and the fixture of that name, and run apart from the others, with ``pytest -m sim``.
"""
