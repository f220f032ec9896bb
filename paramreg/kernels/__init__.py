"""The rule compiler: it traces a rule into kernels, and runs them on one of three backends."""
