"""Stop a run that diverges, and find the parameter or module where it began."""
