"""Ways to spare a test the work on which its claim does not rest. Each takes a `MonkeyPatch`."""

from dataclasses import replace

from robust_cusp.attacks.adaptive import stages as adaptive_stages
from robust_cusp.attacks.worst_case import attempts, eight_bit


def shorten_random_search(patch):
    """worst-case and adaptive spend most of their time on random search of the images that nothing can break. This
    leaves it a tenth of its queries. Not for tests that it finds something, or that it raises no false doubt."""

    def shortened(search):
        return lambda *given, queries, **more: search(*given, queries=queries // 10, **more)

    for module in (attempts, adaptive_stages):
        patch.setattr(module, "random_search", shortened(module.random_search))
    patch.setattr(eight_bit, "_QUERIES", eight_bit._QUERIES // 10)


def shorten_adaptive(patch):
    """Every stage of adaptive still runs, but for a few steps. Not for tests of how well it evades a score."""
    for name, effort in adaptive_stages._EFFORTS.items():
        brief = replace(effort, steps=3, rivals=2, retried_rivals=1, long_steps=3, rounds=1, idle_rounds=1)
        patch.setitem(adaptive_stages._EFFORTS, name, brief)
