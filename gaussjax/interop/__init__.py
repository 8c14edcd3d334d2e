"""Conversions to and from NumPyro, SciPy and scikit-learn, each imported when it is used."""

from ._convert import from_scipy, from_sklearn, to_numpyro, to_scipy

__all__ = ["from_scipy", "from_sklearn", "to_numpyro", "to_scipy"]
