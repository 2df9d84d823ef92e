"""Conversion of user input to a validated, labelled design matrix, for fitting and prediction."""
