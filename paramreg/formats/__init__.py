"""The storage formats of optimizer state and of master weights."""
