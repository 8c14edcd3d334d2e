"""Our distributions behind NumPyro's interface. Importing this module imports NumPyro."""

from typing import cast

from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints, kl

from .._distributions.base import AbstractGaussian
from .._distributions.divergences import kl_divergence
from .._distributions.mixture import Mixture
from .._distributions.normal import Normal
from .._inputs import Shape


class Adapter(Distribution):
    pytree_data_fields = ("law",)

    def __init__(self, law: AbstractGaussian | Normal | Mixture):
        self.law = law
        super().__init__(law.batch_shape, law.event_shape)

    @property
    def batch_shape(self) -> Shape:
        # Read from the leaves, so that one returned from `vmap` is right.
        return self.law.batch_shape

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def has_rsample(self) -> bool:
        return not isinstance(self.law, Mixture)

    def sample(self, key: PRNGKeyArray, sample_shape: Shape = ()) -> Array:
        return self.law.sample(key, sample_shape)

    def log_prob(self, value: Array) -> Array:
        return self.law.log_prob(value)

    @property
    def mean(self) -> Array:
        return self.law.mean

    @property
    def variance(self) -> Array:
        return self.law.variance

    def cdf(self, value: Array) -> Array:
        return super().cdf(value) if self.event_dim else cast(Normal, self.law).cdf(value)

    def icdf(self, q: Array) -> Array:
        return super().icdf(q) if self.event_dim else cast(Normal, self.law).quantile(q)

    def entropy(self) -> Array:
        return super().entropy() if isinstance(self.law, Mixture) else self.law.entropy()


@kl.kl_divergence.register(Adapter, Adapter)
def _divergence(p: Adapter, q: Adapter) -> Array:
    # NumPyro samples the divergences that are not implemented.
    if isinstance(p.law, Mixture) or isinstance(q.law, Mixture):
        raise NotImplementedError
    if isinstance(p.law, Normal) != isinstance(q.law, Normal):
        raise NotImplementedError
    return kl_divergence(p.law, q.law)
