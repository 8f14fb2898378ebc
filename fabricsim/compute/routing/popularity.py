"""A token's chance of picking each expert, by layer and step.

Omits: popularity does not depend on the requests in the batch, and is the same for prefill and decode.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fabricsim.compute.routing.noise import mix, step_noise

Floats = NDArray[np.float32]

# Popular experts lie together: the share of the variance of log popularity that is common to a group.
# Fitted to four SGLang recordings of DeepSeek-V3; see docs/experts.md.
GROUP_SHARE = 0.3

_EPOCHS_PER_DRIFT = 4
_MOST_EPOCHS_AVERAGED = 64
# Keeps an expert that a recording never saw from dividing by zero.
_LEAST_SHARE = 1e-12


def lognormal_popularity(deviation: float, layers: int, experts: int, groups: int, seed: int) -> Floats:
    """[layers, experts], whose logarithm has exactly `deviation` in every layer."""
    if not deviation or experts == 1:
        return np.ones((layers, experts), np.float32)
    random = np.random.default_rng([seed, 0])
    own = random.standard_normal((layers, experts))
    common = random.standard_normal((layers, groups)).repeat(experts // groups, axis=1)
    logs = math.sqrt(1 - GROUP_SHARE) * own + math.sqrt(GROUP_SHARE) * common
    logs -= logs.mean(axis=1, keepdims=True)
    return np.asarray(np.exp(logs * deviation / logs.std(axis=1, keepdims=True)), np.float32)


def pick_chances(popularity: Floats, top_k: int) -> Floats:
    """In proportion to popularity and summing to `top_k`, but at most 1: a token picks an expert only once."""
    chances: Floats = popularity * (top_k / popularity.sum(axis=1, keepdims=True))
    for _ in range(top_k):
        if chances.max() <= 1:
            break
        certain = chances >= 1
        rest = np.where(certain, 0, popularity)
        picks_left = top_k - certain.sum(axis=1, keepdims=True, dtype=np.float32)
        chances = np.where(certain, 1, rest * picks_left / np.maximum(rest.sum(axis=1, keepdims=True), 1e-30))
    return chances


class Popularity:
    """Lasting popularity times a log-normal factor that drifts. It is constant over an epoch of a few steps.

    The factor is drawn afresh every `drift_steps` and blended in between, so any step can be reached directly.
    """

    def __init__(self, lasting: NDArray[np.floating], top_k: int, drift: float, drift_steps: int, seed: int) -> None:
        shares = lasting / lasting.sum(axis=1, keepdims=True)
        self._lasting = np.maximum(shares, _LEAST_SHARE).astype(np.float32)
        self._top_k, self._drift_steps, self._key = top_k, drift_steps, mix(1, seed)
        self.drift = drift
        self.epoch_steps = math.ceil(drift_steps / _EPOCHS_PER_DRIFT)

    def epoch_of(self, step: int) -> int:
        return step // self.epoch_steps if self.drift else 0

    def chances(self, epoch: int) -> Floats:
        """[layers, experts]. Epochs before the run are negative."""
        if not self.drift:
            return pick_chances(self._lasting, self._top_k)
        knot, steps_past = divmod(epoch * self.epoch_steps, self._drift_steps)
        # Weights whose squares sum to 1 keep the deviation the same between knots.
        angle = math.pi / 2 * steps_past / self._drift_steps
        before, after = step_noise(self._key, range(knot, knot + 2), self._lasting.size).normals(self._lasting.shape)
        logs = before * (self.drift * math.cos(angle)) + after * (self.drift * math.sin(angle))
        return pick_chances(self._lasting * np.exp(logs), self._top_k)

    def mean_chances(self, first_step: int, steps: int) -> Floats:
        """What a balancer counts over those steps."""
        first, last = self.epoch_of(first_step), self.epoch_of(first_step + steps - 1)
        epochs = range(first, last + 1, math.ceil((last + 1 - first) / _MOST_EPOCHS_AVERAGED))
        return np.asarray(sum(map(self.chances, epochs)) / len(epochs), np.float32)
