import numpy as np
import pytest


@pytest.fixture(autouse=True)
def remove_extended_precision(monkeypatch):
    """Emulate Windows and Apple silicon, where the widest float is a double."""
    monkeypatch.setattr(np, "longdouble", np.float64)
    monkeypatch.delattr(np, "float128", raising=False)
