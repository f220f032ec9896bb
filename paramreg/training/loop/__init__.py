"""The training loop: its steps, its evaluations and how it ends."""
