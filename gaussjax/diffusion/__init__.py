"""Denoising diffusion: the forward process, its variational bound and its sampler."""

from ._process import ForwardProcess

__all__ = ["ForwardProcess"]
