"""Test cases that cover every pair of settings, in place of every combination."""

import itertools

import pytest


def covering(settings):
    """Few combinations of `settings`' values, among which every two values of two settings meet."""

    def pairs_in(case):
        return set(itertools.combinations(enumerate(case), 2))

    # Ties go to the last values, so list the hardest last: the most devices, the most sharding.
    every = list(itertools.product(*(range(len(values)) for values in settings)))[::-1]
    missing = set().union(*map(pairs_in, every))
    while missing:
        best = max(every, key=lambda case: len(pairs_in(case) & missing))
        missing -= pairs_in(best)
        yield tuple(values[index] for values, index in zip(settings, best, strict=True))


def all_pairs(**settings):
    """Like stacked `pytest.mark.parametrize`s, one for each keyword."""
    cases = list(covering([list(values) for values in settings.values()]))
    return pytest.mark.parametrize(list(settings), cases, ids=str)
