"""The steps of the exact fit for a dense design: initial estimate, working set and vertex."""
