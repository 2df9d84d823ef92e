"""Median regression of food expenditure on income, in Engel's data."""

from qrci import QuantReg, datasets

model = QuantReg.from_formula("foodexp ~ income", datasets.load_engel())
print(model.fit(tau=0.5).summary(se="nid"))
