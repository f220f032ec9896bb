"""Build a task's model, initialize it, check that it fits, and compile it."""
