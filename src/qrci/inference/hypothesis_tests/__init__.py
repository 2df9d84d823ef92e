"""Joint tests of coefficients: Wald, rank score and likelihood ratio."""
