"""The ways to break an image. Each is given pairs of a row and a rival class, and yields candidates for them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice, product

import torch
from torch import Tensor

from robust_cusp.attacks.black_box.square import square
from robust_cusp.attacks.found import Found
from robust_cusp.attacks.gradient.annealed import Softness, annealed
from robust_cusp.attacks.gradient.apgd import apgd
from robust_cusp.attacks.gradient.frank_wolfe import frank_wolfe
from robust_cusp.attacks.gradient.linear import across_the_boundary, estimated_leads, promising_rivals
from robust_cusp.attacks.objectives import cross_entropy, dlr, margin, of_other_classes, top_rivals
from robust_cusp.attacks.worst_case.frontier import Frontier
from robust_cusp.models.views.view import View
from robust_cusp.threats.region import unit
from robust_cusp.threats.sparse import SparseRegion

Attempts = Iterator[Tensor]
"""The scheduler records each before it asks for the next."""

_MOST_ROUNDS, _FASTER = 9, 1.1
_SMOOTHED_STEPS = 12
_REDRAWN_SHARES = (0.8, 0.5, 0.5, 0.3, 0.3)
_WIDE, _SPARSE_STEP = 0.5, 1.0
_MOST_SINGLE_CHANGES = 8 * 64 * 64
_ROOMS = (5.0, 3.0, 1.6)
_TRADE_SOFTNESS, _TRADED_SHARES = (0.3, 0.1, 0.8), (0.3, 0.15, 0.0, 0.0, 0.0, 0.0)


def untargeted(frontier: Frontier, rows: Tensor, _: Tensor) -> Attempts:
    objective = cross_entropy(frontier.fast, frontier.labels[rows])
    yield annealed(objective, frontier.point[rows], frontier.region(rows), 8, 1.5, (0.3, 0.006)).images


def linear(
    frontier: Frontier, rows: Tensor, _: Tensor, count: int, optima: Callable[..., tuple[Tensor, Tensor]]
) -> Attempts:
    """For `count` classes; then for any others that would win if they came as far as the fastest of those did."""
    view, region, labels, clean = (
        frontier.view,
        frontier.region(rows),
        frontier.labels[rows],
        frontier.clean_leads[rows],
    )
    rivals = promising_rivals(view, region, labels, clean, frontier.leads[rows], count, frontier.generator)
    places, best = torch.arange(len(rows), device=rows.device), frontier.point[rows]
    untried, furthest = clean.clone(), torch.zeros_like(region.eps)
    for _round in range(_MOST_ROUNDS):
        best[places], reached = optima(view, region[places], labels[places], rivals)
        yield best
        frontier.leads[rows[places]] = frontier.leads[rows[places]].scatter_reduce(1, rivals, reached, "amax")
        rises = (reached - clean[places].gather(1, rivals)).nan_to_num(0, 0, 0)
        furthest[places] = furthest[places].maximum(rises.amax(dim=1))
        untried[places] = untried[places].scatter(1, rivals, -torch.inf)
        places = (frontier.unbroken(rows) & (untried.amax(dim=1) + _FASTER * furthest > 0)).nonzero()[:, 0]
        if not len(places):
            return
        rivals = top_rivals(untried[places], count // 2)


def targeted(frontier: Frontier, rows: Tensor, rivals: Tensor, view: View, steps: int, softness: Softness) -> Attempts:
    objective, region = margin(view, frontier.labels[rows], rivals), frontier.region(rows)
    yield annealed(objective, region.start(frontier.generator), region, steps, softness=softness).images


def polish(
    frontier: Frontier, rows: Tensor, rivals: Tensor, steps: int, first_step: float, softness: Softness
) -> Attempts:
    """From the best point so far."""
    objective = margin(frontier.view, frontier.labels[rows], rivals)
    yield annealed(objective, frontier.point[rows], frontier.region(rows), steps, first_step, softness).images


def balanced(frontier: Frontier, rows: Tensor, rivals: Tensor, view: View, steps: int) -> Attempts:
    """From the best point so far."""
    objective = margin(view, frontier.labels[rows], rivals)
    yield frank_wolfe(objective, frontier.point[rows], frontier.region(rows), steps, (0.15, 0.005)).images


def hops(frontier: Frontier, rows: Tensor, rivals: Tensor) -> Attempts:
    """Out of a local maximum: part of the best point is drawn anew, and polished again."""
    objective, region = margin(frontier.view, frontier.labels[rows], rivals), frontier.region(rows)
    for share in _REDRAWN_SHARES:
        start = region.redrawn(frontier.point[rows], share, frontier.generator)
        yield annealed(objective, start, region, 12, 2 * share, (0.06, 0.005)).images


def restarts(frontier: Frontier, rows: Tensor, rivals: Tensor, count: int, steps: int, draws: int) -> Attempts:
    """From the best of some draws of pixels, by what a smoothed gradient promises for them."""
    objective, region = margin(frontier.fast, frontier.labels[rows], rivals), frontier.region(rows)
    assert isinstance(region, SparseRegion)
    gradient = objective.softened(_WIDE).with_gradient(region.centre)[1]
    for _ in range(count):
        best = Found.nothing(region.traded(region.centre, gradient, 1.0, frontier.generator))
        for _draw in range(draws if draws > 1 else 0):
            best.keep_better(start := region.traded(region.centre, gradient, 1.0, frontier.generator), objective(start))
        yield annealed(objective, best.images, region, steps, _SPARSE_STEP, (_WIDE, 0.02)).images


def shrinking(frontier: Frontier, rows: Tensor, rivals: Tensor) -> Attempts:
    """From a random point of a larger region, which shrinks as it climbs (Croce and Hein, "Mind the Box"). The nearly
    sharp gradient leads elsewhere each time, where a smoothed one keeps finding the same pixels."""
    labels, region = frontier.labels[rows], frontier.region(rows)
    endless, point = margin(replace(frontier.fast, noise=torch.inf), labels, rivals), region.start(frontier.generator)
    for room in _ROOMS:
        wider = region.like(region.centre, room * region.eps)
        point = annealed(endless, wider.project(point), wider, 8, 0.6, (0.03, 0.03)).images
    yield annealed(margin(frontier.fast, labels, rivals), region.project(point), region, 16, 0.4, (0.02, 0.005)).images


def trades(frontier: Frontier, rows: Tensor, rivals: Tensor, rounds: int) -> Attempts:
    """A local search from the best point. The gradient suggests pixels, and the model's output decides."""
    objective, region = margin(frontier.fast, frontier.labels[rows], rivals), frontier.region(rows)
    assert isinstance(region, SparseRegion)
    found, places = Found.nothing(frontier.point[rows]), torch.arange(len(rows), device=rows.device)
    for softness in islice(cycle(_TRADE_SOFTNESS), rounds):
        own, near = objective[places].softened(softness), region[places]
        reading, gradient = own.with_gradient(found.images[places])
        found.keep_better(found.images[places], reading, places)
        for share in _TRADED_SHARES:
            proposal = near.traded(found.images[places], gradient, share, frontier.generator)
            found.keep_better(proposal, own(proposal), places)
        if not len(places := places[~found.success[places]]):
            break
    yield found.images


def every_pixel(frontier: Frontier, rows: Tensor, _: Tensor) -> Attempts:
    """Where one pixel of a small image may change: each position, in each corner of the colour cube."""
    region, found = frontier.region(rows), Found.nothing(frontier.point[rows])
    places, (channels, height, width) = (region.eps == 1).nonzero()[:, 0], region.centre.shape[1:]
    if not len(places) or 2**channels * height * width > _MOST_SINGLE_CHANGES:
        return
    objective, region = margin(frontier.view, frontier.labels[rows[places]]), region[places]
    colours = region.centre.new_tensor(list(product((0, 1), repeat=channels)))
    for colour, down, across in product(colours, range(height), range(width)):
        images = region.centre.clone()
        images[:, :, down, across] = colour
        found.keep_better(images := region.within_mask(images), objective(images), places)
    yield found.images


def targeted_apgd(frontier: Frontier, rows: Tensor, rivals: Tensor, steps: int) -> Attempts:
    objective, region = dlr(frontier.view, frontier.labels[rows], rivals), frontier.region(rows)
    yield apgd(objective, region.start(frontier.generator), region, steps, stop_early=True).images


def smoothed(frontier: Frontier, rows: Tensor, rivals: Tensor) -> Attempts:
    """Follow the mean gradient of noisy copies. A ripple on the input gives each pixel local maxima, which cancel."""
    objective, region = margin(frontier.fast, frontier.labels[rows], rivals), frontier.region(rows)
    point, mean = frontier.point[rows], torch.zeros_like(region.centre)
    for noise in torch.linspace(0.5, 0.15, _SMOOTHED_STEPS).tolist():
        gradient = objective.with_gradient(torch.lerp(point, region.start(frontier.generator), noise))[1]
        mean = 0.9 * mean + unit(gradient)
        point = torch.lerp(point, region.extreme(mean), 0.5)
    yield region.extreme(mean)


def boundary(frontier: Frontier, rows: Tensor, rivals: Tensor, rounds: int) -> Attempts:
    objective, region = margin(frontier.view, frontier.labels[rows], rivals), frontier.region(rows)
    point = frontier.point[rows]
    for _ in range(rounds):
        yield (point := across_the_boundary(objective, region, point))


def estimated_step(frontier: Frontier, rows: Tensor, rivals: Tensor) -> Attempts:
    """From the best point so far."""
    region, point = frontier.region(rows), frontier.point[rows]
    gradients = estimated_leads(frontier.view.on_real_values(), region, point, frontier.labels[rows], rivals[:, None])
    furthest = region.extreme(torch.cat(list(gradients)))
    for share in (1.0, 0.5, 0.25):
        yield torch.lerp(point, furthest, share)


def other_images(frontier: Frontier, rows: Tensor, _: Tensor, donors: tuple[Tensor, Tensor]) -> Attempts:
    """Move toward an image of another class: with a large enough epsilon this beats any kind of masking."""
    images, labels = donors
    for _draw in range(4):
        others = of_other_classes(labels, frontier.labels[rows], frontier.generator)
        yield frontier.region(rows).project(images[others])


def random_search(
    frontier: Frontier, rows: Tensor, _: Tensor, queries: int, first_query: int, patience: int | None
) -> Attempts:
    """From the best point so far, with the smaller squares of a later query; or from scratch."""
    objective = margin(frontier.view.on_real_values(), frontier.labels[rows])
    start = frontier.point[rows] if first_query else None
    yield square(objective, frontier.region(rows), frontier.generator, queries, start, first_query, patience).images
