"""The worst-case search's stages, cheapest first, each with the images that it is sent."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from robust_cusp.attacks.budget import Budget
from robust_cusp.attacks.checks.diagnosis import Diagnosis
from robust_cusp.attacks.gradient.annealed import SHARP, Softness
from robust_cusp.attacks.gradient.linear import estimated_optima, linear_optima
from robust_cusp.attacks.worst_case import attempts
from robust_cusp.attacks.worst_case.attempts import Attempts
from robust_cusp.attacks.worst_case.frontier import Frontier
from robust_cusp.models.views.view import View
from robust_cusp.threats.registry import Threat

Attempt = Callable[[Frontier, Tensor, Tensor], Attempts]
# By effort: how many times the usual probes a budget has, and how many times its reach it allows.
_PROBES = {"quick": 0.3, "standard": 1.0, "thorough": 6.0}
_SAFETY = {"quick": 1.0, "standard": 2.0, "thorough": 5.0}
_SAFETY_IN_DOUBT = 3.0


@dataclass(frozen=True)
class Stage:
    name: str
    attempts: Attempt
    budget: Budget | None = None
    """None sends it every image."""
    in_doubt: Budget | None = None
    """The budget once gradients are in doubt."""
    rivals: int | None = None
    """It aims at each of an image's closest classes, up to so many. None for one that runs once for an image."""
    assured: int = 0
    """So many of these it is sent whatever the budget says."""
    gradient_free: bool = False
    """Images without a usable gradient get it whatever the budget says."""


@dataclass(frozen=True)
class _Stages:
    """Makes stages whose budgets suit the effort, the model and the number of images."""

    effort: str
    diagnosis: Diagnosis
    images: float

    def budgeted(
        self, name: str, attempt: Attempt, share: float, rivals: int | None = None, in_doubt: float = 0
    ) -> Stage:
        """`share` of the images are its probes, and three times as many, or `in_doubt`, under doubt."""
        # A repaired gradient is only a guess, and so is the gap that it leaves: a quantised model may tip over by
        # rounding.
        wariness, least_reach = (2.5, 0.25) if self.diagnosis.exact.repair else (1, 0.0)
        # Without a gradient, the gains are rarer and less even.
        scale, safety = _PROBES[self.effort] * self.images, _SAFETY[self.effort] * (1 if rivals else 2)
        wider = Budget(math.ceil(scale * (in_doubt or 3 * share)), max(safety, _SAFETY_IN_DOUBT))
        usual = Budget(math.ceil(scale * share * wariness), safety, reach=least_reach if rivals else 0.0)
        return Stage(name, attempt, usual, wider, rivals)

    def targeted(self, view: View, steps: int, softness: Softness, share: float, rivals: int) -> Stage:
        attempt = partial(attempts.targeted, view=view, steps=steps, softness=softness)
        return self.budgeted("soft-targeted", attempt, share, rivals * (1 + (self.effort == "thorough")))

    def polish(self, steps: int, first_step: float, softness: Softness, share: float) -> Stage:
        attempt = partial(attempts.polish, steps=steps, first_step=first_step, softness=softness)
        return self.budgeted("soft-targeted", attempt, share, rivals=1)

    def contenders(self) -> list[Stage]:
        """Early, since the long runs would be wasted on what only these can break."""
        return [self.targeted(view, 30, (0.3, 0.01), share=0.5, rivals=3) for view in self.diagnosis.contenders]

    def other_views(self) -> list[Stage]:
        plan = []
        for view in self.diagnosis.contenders:
            plan.append(self.budgeted("soft-targeted", partial(attempts.balanced, view=view, steps=40), 0.15, rivals=2))
            if view.repair is None and self.effort != "quick":
                plan.append(self.targeted(view, 100, (0.7, 0.01), share=0.05, rivals=2))
        if plan and self.effort != "quick":
            plan.append(self.polish(20, 0.2, (0.03, 0.005), share=0.04))
        return plan + [self.targeted(view, 30, SHARP, share=0.5, rivals=3) for view in self.diagnosis.runners_up]

    def for_everyone(self, name: str, attempt: Attempt) -> Stage:
        return replace(self.budgeted(name, attempt, 0.2, rivals=1), assured=int(self.effort != "quick"), in_doubt=None)

    def without_gradients(self, name: str, attempt: Attempt, share: float, in_doubt: float) -> Stage:
        budgeted = replace(self.budgeted(name, attempt, share, in_doubt=in_doubt), gradient_free=True)
        return replace(budgeted, budget=None, in_doubt=None) if self.diagnosis.masked else budgeted

    def square(
        self, queries: int, first_query: int, share: float, in_doubt: float, patience: int | None = None
    ) -> Stage:
        attempt = partial(attempts.random_search, queries=queries, first_query=first_query, patience=patience)
        return self.without_gradients("square", attempt, share, in_doubt)

    def openers(self) -> list[Stage]:
        count = {"quick": 9, "standard": 20, "thorough": 1000}[self.effort]
        donors = self.diagnosis.of_target or self.diagnosis.probe
        return [
            Stage("soft-pgd", attempts.untargeted),
            Stage("linear", partial(attempts.linear, count=count, optima=linear_optima)),
            self.without_gradients("other-image", partial(attempts.other_images, donors=donors), 0, 1),
            self.without_gradients(
                "finite-differences", partial(attempts.linear, count=20, optima=estimated_optima), 0, 0.12
            ),
        ]


def stages(effort: str, diagnosis: Diagnosis, images: float, threat: Threat) -> list[Stage]:
    make = _Stages(effort, diagnosis, images)
    if threat.kind == "sparse":
        return make.openers() + _sparse(make, threat)
    # Doubt brings back the whole search, since the gradient may then be of no use at all.
    is_short = diagnosis.is_noisy and effort != "thorough" and not diagnosis.doubted
    return make.openers() + (_noisy(make) if is_short else _dense(make))


def _noisy(make: _Stages) -> list[Stage]:
    """Averaged gradients alone: the noise drowns what random search, restarts and fine steps would gain."""
    view = make.diagnosis.exact.scale_free()
    return [
        replace(make.targeted(view, 12, (0.3, 0.01), share=0.2, rivals=3), assured=2),
        *make.contenders(),
        make.polish(30, 0.8, (0.08, 0.008), share=0.1),
        *make.other_views(),
        make.square(1000, 1500, share=0, in_doubt=0.3),
    ]


def _dense(make: _Stages) -> list[Stage]:
    effort, diagnosis = make.effort, make.diagnosis
    quick, thorough, standard = effort == "quick", effort == "thorough", effort != "quick"
    exact, fast = diagnosis.exact.scale_free(), diagnosis.fast.scale_free()
    plan = [
        replace(make.targeted(fast, 8, (0.4, 0.01), 0.5, rivals=9), assured=1 if quick else 9 if thorough else 3),
        *make.contenders(),
        # Before any polish, which serves the closest rival alone, and would hide how far the others can still come.
        make.targeted(fast, 12 if quick else 24, (0.3, 0.01), 0.25, rivals=4),
        make.polish(15, 0.6, (0.08, 0.008), 0.15),
    ]
    long_runs = [
        make.targeted(exact, 100, (0.7, 0.01), 0.05, rivals=2),
        make.polish(60, 1.0, (0.15, 0.007), 0.05),
        make.budgeted("apgd", partial(attempts.targeted_apgd, steps=100), 0.02, rivals=9 if thorough else 2),
        make.targeted(exact, 100, (0.3, 0.003), 0.03, rivals=2),
        make.budgeted("soft-targeted", attempts.hops, 0.04, rivals=1),
        make.polish(40, 0.3, (0.03, 0.001), 0.04),
    ]
    # A restart has the budget of the first run, so it goes only as far as that has shown to pay.
    plan += long_runs * (4 if thorough else 2 * standard)
    refining = make.square(200 if quick else 1000, 1500, 0.08, 0, None if exact.repair or thorough else 150)
    return [
        *plan,
        *make.other_views(),
        make.for_everyone("smoothed", attempts.smoothed),
        make.budgeted("smoothed", attempts.smoothed, 0.05, rivals=3),
        make.for_everyone("boundary", partial(attempts.boundary, rounds=1)),
        make.budgeted("boundary", partial(attempts.boundary, rounds=3), 0.08, rivals=3),
        # A bridge is only the mean slope of what it spans.
        make.budgeted("finite-differences", attempts.estimated_step, 0.01 * diagnosis.bridged),
        refining,
        *[make.square(1000, 4000, 0.03, 0, patience=150)] * standard,
        make.square(200 if quick else 1000, 1500, 0, 0.3),
        make.square(1000 if quick else 10_000 if thorough else 5000, 0, 0.008 * thorough, 0.045 * standard),
    ]


def _sparse(make: _Stages, threat: Threat) -> list[Stage]:
    """Which pixels to take is a lottery, so many short runs pay better than a few long ones."""
    rounds = {"quick": 1, "standard": threat.rounds, "thorough": 3 * threat.rounds + 3}[make.effort]

    def restarts(count: int, steps: int, share: float, rivals: int) -> Stage:
        attempt = partial(attempts.restarts, count=count, steps=steps, draws=threat.draws)
        return make.budgeted("restarts", attempt, share, rivals)

    def trades(count: int, share: float) -> Stage:
        return make.budgeted("trades", partial(attempts.trades, rounds=count), share, rivals=1)

    def one_round() -> list[Stage]:
        return [
            restarts(3, 8, 0.1, rivals=3),
            *[make.budgeted("restarts", attempts.shrinking, 0.25, rivals=2)] * (3 * threat.shrinks),
            make.polish(20, 0.5, (0.1, 0.01), 0.1),
            trades(12 // threat.rounds, 0.1),
            *[make.budgeted("restarts", attempts.hops, 0.05, rivals=1)] * (rounds > 1),
            restarts(1, 40, 0.05, rivals=2),
        ]

    return [
        replace(restarts(1, 8, 0.5, rivals=9), assured=1 if make.effort == "quick" else 3),
        replace(trades(4, 0.3), assured=1),
        *make.contenders(),
        *one_round() * rounds,
        *make.other_views(),
        make.polish(40, 0.1, (0.03, 0.001), 0.04),
        make.square(300, 200, 0.05, 0, patience=100),
        make.square(1000 * rounds, 0, 0, 0.1),
        *[Stage("every-pixel", attempts.every_pixel)] * (make.effort == "thorough" and threat.is_whole),
    ]


def unbudgeted(plan: list[Stage]) -> list[Stage]:
    """For a few suspect images: each is sent every stage that doubt about the whole model could have sent it."""

    def is_run_in_doubt(stage: Stage) -> bool:
        return stage.in_doubt is None or stage.in_doubt.probes > 0 or stage.gradient_free

    return [replace(stage, budget=None) if is_run_in_doubt(stage) else stage for stage in plan]


def widened(plan: list[Stage]) -> list[Stage]:
    """After `plan` has run. Each gradient-free stage starts with the furthest reach that any of them has shown."""
    furthest = max((stage.budget.reach for stage in plan if stage.gradient_free and stage.budget), default=0.0)
    return [
        replace(stage, budget=stage.in_doubt and replace(stage.in_doubt, reach=reach))
        for stage in plan
        for reach in [furthest if stage.gradient_free or not stage.budget else stage.budget.reach]
    ]
