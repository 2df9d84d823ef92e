"""The independent units of a sample: rows, clusters or blocks of time."""
