"""Training on several ranks: starting and joining a job, and the ddp and fsdp strategies."""
