"""The adapter for maketables."""

from typing import Any

lazy from maketables import extractors

from qrci.results import SingleResults


def register_maketables() -> None:
    """Make ``maketables.ETable`` show each result's quantile, method and pseudo R-squared.

    Otherwise it treats a result as one from statsmodels, and shows only statsmodels' statistics.
    """

    class Extractor(extractors.PluginExtractor):  # type: ignore[misc]
        def can_handle(self, model: Any) -> bool:
            return isinstance(model, SingleResults)

    # maketables tries its extractors in order, and its registration function appends to the list.
    registry = extractors._EXTRACTOR_REGISTRY
    registry[:] = [Extractor(), *(other for other in registry if other.__module__ != __name__)]
