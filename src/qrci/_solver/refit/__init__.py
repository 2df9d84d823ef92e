"""Many related problems at once: bootstrap replicates, groups and profile losses."""
