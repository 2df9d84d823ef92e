"""Formulas: parsing, evaluation, and the design matrix that patsy builds from them."""
