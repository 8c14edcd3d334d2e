"""An LSTM-VAE over windows of sensor readings, and the alarm that it raises."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

import gaussjax as gj

from .._training import train

WINDOW = 20
HIDDEN = 16
LATENTS = 4
# No sensor is trusted to within less than this share of its usual innovation.
LEAST_STDDEV = 0.3
# The threshold, as a multiple of the deepest drop on the normal rows.
MARGIN = 2.5
# Stands in for that drop where the normal rows never vary.
LEAST_DROP = 0.1
EPOCHS = 40
BATCH = 32
MOST_WINDOWS = 2048
LEAST_ROWS = WINDOW + BATCH
LEAST_READINGS = 10

Readings = Float[np.ndarray, "rows sensors"]
Windows = Float[Array, "windows steps sensors"]


class LSTMVAE(eqx.Module):
    encoder: eqx.nn.LSTMCell
    head: gj.nn.GaussianHead
    decoder: eqx.nn.LSTMCell
    readout: eqx.nn.Linear

    def __init__(self, sensors: int, key: PRNGKeyArray):
        keys = jax.random.split(key, 4)
        self.encoder = eqx.nn.LSTMCell(sensors, HIDDEN, key=keys[0])
        self.head = gj.nn.GaussianHead(HIDDEN, LATENTS, key=keys[1])
        self.decoder = eqx.nn.LSTMCell(LATENTS, HIDDEN, key=keys[2])
        self.readout = eqx.nn.Linear(HIDDEN, 2 * sensors, key=keys[3])

    def encode(self, windows: Windows) -> gj.Gaussian:
        return self.head(_run(self.encoder, jnp.nan_to_num(windows))[:, -1])

    def decode(self, z: Float[Array, "windows latents"]) -> gj.Normal:
        """A mean and a stddev for each sensor at each step."""
        hidden = _run(self.decoder, jnp.repeat(z[:, None], WINDOW, 1))
        mean, spread = jnp.split(jax.vmap(jax.vmap(self.readout))(hidden), 2, -1)
        return gj.Normal(mean, stddev=LEAST_STDDEV + jax.nn.softplus(spread))


def _run(cell: eqx.nn.LSTMCell, inputs: Windows) -> Float[Array, "windows steps hidden"]:
    def step(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        state = cell(x, state)
        return state, state[0]

    start = jnp.zeros(HIDDEN), jnp.zeros(HIDDEN)
    return jax.vmap(lambda series: jax.lax.scan(step, start, series)[1])(inputs)


def loss(model: LSTMVAE, key: PRNGKeyArray, windows: Windows) -> Float[Array, ""]:
    def log_likelihood(z: Array) -> Array:
        return model.decode(z).log_prob(windows, mask=~jnp.isnan(windows)).sum((1, 2))

    prior = gj.Gaussian.standard(LATENTS)
    return -gj.nn.elbo(key, model.encode(windows), prior, log_likelihood).value.mean()


def _without_glitches(readings: Readings, normal_rows: int) -> Readings:
    """Blanks wild readings in the normal rows, since one would set every sensor's threshold."""
    normal = readings[:normal_rows]
    low, high = np.nanquantile(normal, [0.01, 0.99], axis=0, method="nearest")
    is_wild = (high > low) & ((normal < 2 * low - high) | (normal > 2 * high - low))
    return np.vstack([np.where(is_wild, np.nan, normal), readings[normal_rows:]])


def drift(readings: Readings, normal_rows: int) -> tuple[Readings, Readings]:
    """The mean and stddev of each reading given that sensor's last one, as an AR(1) process.

    A sensor that wanders, such as a temperature, is then judged by its changes, and one
    that holds a level is judged by its distance from it.
    """
    normal = readings[:normal_rows]
    center, spread = np.nanmean(normal, 0), np.nanstd(normal, 0)
    # Any change in a constant sensor is far outside this.
    spread = np.where(np.nanmax(normal, 0) > np.nanmin(normal, 0), spread, 0)
    spread = np.where(spread > 0, spread, 1e-6 * np.where(center == 0, 1, abs(center)))
    scaled = (readings - center) / spread

    rows = np.arange(len(readings))[:, None]
    seen = np.maximum.accumulate(np.where(np.isnan(readings), -1, rows))
    last = np.vstack([np.full_like(seen[:1], -1), seen[:-1]])
    previous, gap = np.take_along_axis(scaled, last, 0), np.where(last < 0, np.inf, rows - last)

    # The correlation comes from each sensor's shortest gap, which is 1 unless it is slow.
    gaps = np.where(np.isnan(normal), np.inf, gap[:normal_rows])
    is_close = gaps == gaps.min(0)
    squares = np.mean((scaled - previous)[:normal_rows] ** 2, 0, where=is_close)
    persistence = np.clip(1 - squares / 2, 0, 1 - 1 / normal_rows) ** (1 / gaps.min(0))
    kept = np.where(squares > 0, persistence, 0) ** gap
    return center + spread * kept * np.nan_to_num(previous), spread * np.sqrt(1 - kept**2)


@eqx.filter_jit
def _reconstruct(model: LSTMVAE, padded: Array) -> tuple[Array, Array, Array, Array]:
    """For each row's window, each sensor's summed log-likelihood and count, and its last law."""

    def one(row: Array) -> tuple[Array, ...]:
        window = jax.lax.dynamic_slice_in_dim(padded, row, WINDOW)[None]
        law, present = model.decode(model.encode(window).mean), ~jnp.isnan(window)
        total = law.log_prob(window, mask=present).sum((0, 1))
        return total, present.sum((0, 1)), law.mean[0, -1], law.stddev[0, -1]

    return jax.lax.map(one, jnp.arange(len(padded) - WINDOW + 1), batch_size=256)


class Scores(NamedTuple):
    """For each row, from that row and earlier ones. Drops are in nats per row."""

    mean: Readings
    stddev: Readings
    drops: Readings
    threshold: float

    @property
    def drop(self) -> Float[np.ndarray, " rows"]:
        """That of the worst sensor, which the noise of many sound ones cannot drown."""
        return self.drops.max(1)

    @property
    def alarm(self) -> Bool[np.ndarray, " rows"]:
        return self.drop > self.threshold


def detect(key: PRNGKeyArray, readings: Readings, normal_rows: int, epochs: int = EPOCHS) -> Scores:
    """Learns from the first `normal_rows`, and scores every row. NaN is a missing reading."""
    readings = _without_glitches(readings, normal_rows)
    expected, spread = drift(readings, normal_rows)
    # The limit keeps the squares of wild readings within float32.
    innovations = np.clip((readings - expected) / spread, -1e9, 1e9)
    padded = jnp.asarray(np.pad(innovations, [(WINDOW - 1, 0), (0, 0)], constant_values=np.nan))

    count = min(normal_rows - WINDOW + 1, MOST_WINDOWS)
    starts = np.linspace(WINDOW - 1, normal_rows - 1, count, dtype=int)
    windows = padded[np.add.outer(starts, np.arange(WINDOW))]
    model_key, key = jax.random.split(key)
    model = LSTMVAE(readings.shape[1], model_key)
    model = train(key, model, loss, windows, epochs=epochs, batch_size=BATCH, learning_rate=1e-2)

    totals, counts, mean, stddev = (np.asarray(x, float) for x in _reconstruct(model, padded))
    usual = totals[:normal_rows].sum(0) / counts[:normal_rows].sum(0)
    drops = (usual * counts - totals) / WINDOW
    threshold = MARGIN * max(drops[:normal_rows].max(), LEAST_DROP)
    return Scores(expected + spread * mean, spread * stddev, drops, threshold)
