"""Conversion of a trained smooth to and from JSON-compatible values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qrci._formula.additive_syntax import SmoothSpec, create_smooth_spec
from qrci._formula.factor import Factor
from qrci._formula.smooth import Smooth
from qrci._formula.smooth_basis import MIN_KNOT_SPACING, SplineBasis
from qrci._io.json_codec import decode_array, require_type
from qrci.errors import InputError

_OPTION_KEYS = ("by", "shape", "cyclic", "penalty", "smoothing")


def encode_smooth(smooth: Smooth) -> dict[str, Any]:
    """Encode a smooth's options, knots and centring."""
    options = {key: getattr(smooth.spec, key) for key in ("variables", *_OPTION_KEYS)}
    return {key: list(x) if isinstance(x, tuple) else x for key, x in options.items()} | {
        "bases": [{"bounds": [b.lower, b.upper], "knots": b.knots.tolist()} for b in smooth.bases],
        "levels": smooth.levels,
        "ranges": smooth.ranges.tolist(),
        "means": None if smooth.means is None else smooth.means.tolist(),
    }


def _decode_basis(encoded: Mapping[str, Any], spec: SmoothSpec) -> SplineBasis:
    lower, upper = decode_array(encoded["bounds"], 2, finite=True).tolist()
    if not 0 < upper - lower < np.inf or spec.cyclic not in (None, (lower, upper)):
        raise ValueError(f"{spec.name} has the invalid bounds {lower:g} and {upper:g}")
    knots = decode_array(encoded["knots"], -1, finite=True)
    basis = SplineBasis(lower, upper, knots, spec.degree, spec.cyclic is not None)
    if basis.size < spec.min_size or np.diff(knots).min() < MIN_KNOT_SPACING / 2:
        raise ValueError(f"the knots of {spec.name} are too few, or do not increase")
    if not 0 <= knots[0] <= (1 if spec.cyclic else 0) or knots[-1] != knots[0] + 1:
        raise ValueError(f"the knots of {spec.name} do not span a unit interval")
    return basis


def _count_levels(factor: Factor) -> int | None:
    if factor.is_boolean:
        return 2
    return None if factor.levels is None else len(factor.levels)


def decode_smooth(encoded: Mapping[str, Any], factors: Mapping[str, Factor]) -> Smooth:
    """Invert `encode_smooth`, given the formula's decoded ``factors``."""
    variables = tuple(require_type(encoded["variables"], list, "a smooth's variables"))
    try:
        spec = create_smooth_spec(variables, **{key: encoded[key] for key in _OPTION_KEYS})
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from None
    if (levels := encoded["levels"]) is not None:
        levels = [require_type(x, str, "a level") for x in require_type(levels, list, "levels")]
    level_count = None if spec.by is None else _count_levels(factors[spec.by])
    has_factor_argument = any(_count_levels(factors[code]) for code in variables)
    if has_factor_argument or level_count != (None if levels is None else len(levels)):
        raise ValueError(f"the levels of {spec.name} do not match those of its factors")
    pairs = zip(encoded["bases"], variables, strict=True)
    bases = tuple(_decode_basis(item, spec) for item, _ in pairs)
    ranges = decode_array(encoded["ranges"], level_count or 1, len(variables), 2, finite=True)
    smooth = Smooth(spec, bases, levels, ranges)
    if smooth.is_centered:
        smooth.means = decode_array(encoded["means"], len(ranges), smooth.width, finite=True)
    return smooth
