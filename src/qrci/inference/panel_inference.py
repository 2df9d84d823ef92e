"""`PanelInference`: what the default method returns when unit effects bias the coefficients."""

from dataclasses import dataclass, fields

from qrci.inference.base import Inference


@dataclass(frozen=True, eq=False, kw_only=True)
class PanelInference(Inference):
    """An inference with a ``bias``. ``debiased`` is the inference for the coefficients less it.

    With ``is_midpoint``, the centre of ``corrected`` is about halfway between the two estimates.
    """

    debiased: Inference
    is_midpoint: bool

    @classmethod
    def from_inference(
        cls, inference: Inference, debiased: Inference, *, is_midpoint: bool
    ) -> PanelInference:
        """Return ``inference`` with the two further attributes."""
        values = {field.name: getattr(inference, field.name) for field in fields(Inference)}
        return cls(**values, debiased=debiased, is_midpoint=is_midpoint)
