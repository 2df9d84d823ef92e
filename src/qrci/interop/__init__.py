"""Adapters for the regression table libraries that require registration."""

from qrci.interop._maketables import register_maketables
from qrci.interop._stargazer import register_stargazer

__all__ = ["register_maketables", "register_stargazer"]
