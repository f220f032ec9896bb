"""The ``triton`` backend, which updates many tensors in one launch through a table of addresses."""
