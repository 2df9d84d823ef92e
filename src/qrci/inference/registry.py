"""Resolution of the ``se`` argument to an inference method."""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace

from qrci._validation import check_choice, format_items
from qrci.errors import InputError
from qrci.inference.base import Method
from qrci.inference.bootstrap import PWY, WXY, XY, Boot, Cluster, Wild
from qrci.inference.mcmb import MCMB
from qrci.inference.rank import RIID, RNID
from qrci.inference.runner import get_method_name
from qrci.inference.sandwich import IID, NID, Ker

METHODS: dict[str, Callable[[], Method]] = {
    cls.name: cls for cls in (Boot, IID, NID, Ker, RIID, RNID, XY, WXY, PWY, MCMB, Wild, Cluster)
}
_ROBUST_ADVICE = (
    "The default, se='boot', is robust to heteroscedasticity; the sandwiches are se='nid' and "
    "se='ker'."
)
_CLUSTER_ADVICE = (
    "Pass groups= to the model; the default, se='boot', then resamples whole clusters."
)
_SERIAL_ADVICE = "Pass time= to the model; se='nid' then gives Newey and West's covariance."
# The names that statsmodels, Stata and fixest use for covariances that have other names here.
_ADVICE_BY_FOREIGN_NAME = {
    **dict.fromkeys(["robust", "hetero", "sandwich", "hc0", "hc1", "hc2", "hc3"], _ROBUST_ADVICE),
    **dict.fromkeys(["clustered", "twoway", "crv1", "crv3"], _CLUSTER_ADVICE),
    **dict.fromkeys(["hac", "nw", "newey", "newey_west"], _SERIAL_ADVICE),
}


def label_methods(methods: Iterable[str | Method]) -> dict[str, Method]:
    """Map a unique label to each method: its name, with any options that distinguish it."""
    resolved = [resolve_method(se) for se in ([methods] if isinstance(methods, str) else methods)]
    names = [get_method_name(method) for method in resolved]
    methods_by_label = {}
    for name, method in zip(names, resolved, strict=True):
        same_name_options = [vars(other) for other in resolved if get_method_name(other) == name]
        options = [
            f"{option}={value}"
            for option, value in vars(method).items()
            if any(other.get(option) != value for other in same_name_options)
        ]
        methods_by_label[f"{name}({', '.join(options)})" if options else name] = method
    if len(methods_by_label) < len(names) or not names:
        raise InputError(f"methods must be non-empty and have no duplicates; got {names}.")
    return methods_by_label


def get_option_names(method: object) -> list[str]:
    """Return the option names of ``method``, which are its fields if it is a dataclass."""
    return [field.name for field in fields(method)] if is_dataclass(method) else []


def resolve_method(se: str | Method, **options: object) -> Method:
    """Return the method that ``se`` names or is, with ``options`` applied."""
    if isinstance(se, str):
        if advice := _ADVICE_BY_FOREIGN_NAME.get(se.lower()):
            raise InputError(f"Unknown method se={se!r}. {advice}")
        if se == "rank":
            raise InputError(
                "Unknown method 'rank'. For rank intervals, use se='rnid', or se='riid', which "
                "is quantreg's 'rank' and assumes identically distributed errors."
            )
        check_choice(se, "method", METHODS)
        method = METHODS[se]()
    elif isinstance(se, type) or not callable(getattr(se, "compute", None)):
        raise TypeError(
            f"se must be a method's name, or an instance with compute(fit); got {se!r}."
        )
    else:
        method = se
    if not options:
        return method
    valid_options = get_option_names(method)
    if unknown := [option for option in options if option not in valid_options]:
        raise TypeError(
            f"se={get_method_name(method)!r} has no option {format_items(unknown)}. "
            f"Its options are {format_items(valid_options) or 'none'}."
        )
    return replace(method, **options)  # type: ignore[type-var]
