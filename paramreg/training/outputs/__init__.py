"""What a run writes and reports: its folder, its logs and its events."""
