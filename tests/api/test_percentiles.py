import numpy as np

from fabricsim.results.percentiles import summarise


def test_percentiles_are_numpys():
    for size in range(1, 203):
        sample = np.random.default_rng(size).lognormal(size=size)
        found = summarise(sample)
        assert [found["p50"], found["p90"], found["p99"]] == np.percentile(sample, [50, 90, 99]).tolist()
