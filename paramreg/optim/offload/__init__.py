"""Offloading: a parameter stays on its accelerator, and the CPU holds its state and updates it.

The weights on the device are the only copy of them. A step streams them through a few pinned
buffers, so a write to them from other code stands, as it does without offloading.
"""
