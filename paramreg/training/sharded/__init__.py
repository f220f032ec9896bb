"""The ``fsdp`` strategy. The trainer imports this package only when a run is sharded."""
