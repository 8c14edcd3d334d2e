"""The libraries that rows compare with. One that is not installed is left out."""

import functools
import importlib
import importlib.util

MODULES = {
    "NumPyro": "numpyro",
    "distrax": "distrax",
    "TFP": "tensorflow_probability",
    "gmmx": "gmmx",
    "dynamax": "dynamax",
    "tinygp": "tinygp",
    "GPJax": "gpjax",
    "SciPy": "scipy",
    "scikit-learn": "sklearn",
    "statsmodels": "statsmodels",
}
# These take NumPy arrays, and run outside `jit`.
PLAIN = ("SciPy", "scikit-learn", "statsmodels")
# gmmx's gradient with respect to a covariance is NaN.
NO_GRADIENT = (*PLAIN, "gmmx")
NO_FLOAT64 = ("gmmx",)


class Lazy:
    """A module that is imported when it is first used."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)


@functools.cache
def is_installed(contender):
    return contender not in MODULES or importlib.util.find_spec(MODULES[contender]) is not None
