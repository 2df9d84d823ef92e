"""Compiled loops: arrays in, arrays out. Importing a module here imports numba."""
