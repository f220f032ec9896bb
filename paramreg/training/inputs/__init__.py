"""Open datasets and streams, and turn them into batches on a device."""
