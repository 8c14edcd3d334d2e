"""PyTorch's side of the benchmark. It runs in its own environment, and imports no JAX."""

import pickle
import sys

import torch
from torch.distributions import LowRankMultivariateNormal, MultivariateNormal, kl_divergence

from .timing import sample_times

DEVICE = "cuda" if sys.argv[1:] == ["gpu"] else "cpu"


def prepare(work, form, gradient, parameters, data):
    keyword = "covariance_matrix" if form == "moment" else "precision_matrix"
    parameters = [torch.tensor(x, device=DEVICE, requires_grad=gradient) for x in parameters]
    data = [torch.tensor(x, device=DEVICE) for x in data]

    def build(mean, matrix, factor=None):
        if factor is not None:
            return LowRankMultivariateNormal(mean, factor, matrix, validate_args=False)
        return MultivariateNormal(mean, **{keyword: matrix}, validate_args=False)

    def call():
        if work.endswith("kl"):
            half = len(parameters) // 2
            value = kl_divergence(build(*parameters[:half]), build(*parameters[half:]))
        else:
            value = build(*parameters).log_prob(*data)
        if not gradient:
            return [value]
        total = value.sum()
        return [total, *torch.autograd.grad(total, parameters)]

    def finished():
        results = call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return results

    return finished


def serve():
    """Answers a row with its results, and a number of seconds with times for that row."""
    reply, call = str(torch.__version__), None
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        request = pickle.load(sys.stdin.buffer)
        if request is None:
            return
        if isinstance(request, float):
            reply = sample_times(call, request)
        else:
            call = prepare(*request)
            reply = [x.detach().cpu().numpy() for x in call()]


if __name__ == "__main__":
    serve()
