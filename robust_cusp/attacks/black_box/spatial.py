"""The search for the worst pose. It reads nothing but the model's answers, so it is the same with any access."""

from collections.abc import Sequence

import torch

from robust_cusp.attacks.black_box.scheduler import Scheduler
from robust_cusp.attacks.poses import AT_ONCE, PoseSearch, drawn, images_at_once
from robust_cusp.models.views.view import View


class PoseScheduler(Scheduler):
    def _search(self, surrogates: Sequence[View]) -> None:
        breaks, device = self.first.breaks, self.labels.device
        search, level = PoseSearch(len(self.labels), self.effort, self.generator, device), breaks.level - 1
        while len(waiting := self.everyone[(level >= self.first.lowest) & ~search.is_done]):
            # Those that have had least go first, should the queries run out.
            waiting = waiting[search.round[waiting].argsort(stable=True)][: images_at_once(self.closest)]
            if not len(rows := self._affordable(waiting, AT_ONCE + len(self.goals) * (self.confirming + 1))):
                self.counts["unfinished"] = len(waiting)
                break
            region = breaks.region(rows, level[rows])
            poses, images = search.proposed(rows, region)
            leads = self.oracle.leads(images, self.labels[rows].repeat_interleave(AT_ONCE, dim=0))
            pose, lead = search.learn(rows, poses, leads)
            if (won := lead > 0).any():
                before = breaks.level[rows]
                self._offer(self.first, rows[won], drawn(region[won], pose[won]), region[won], "poses", seen=True)
                self.counts["finer-poses-win"] += int(
                    ((breaks.level[rows] < before) & search.was_at_random[rows]).sum()
                )
            # A break that rounding to 8 bits undoes keeps the image at its size, while there are poses left.
            in_all = torch.stack([goal.breaks.level for goal in self.goals]).amax(dim=0) <= level
            onward = self.everyone[(breaks.level <= level) & (in_all | search.is_done)]
            level[onward] = breaks.level[onward] - 1
            search.start_again(onward)
        self.closest = drawn(breaks.region(self.everyone, level.clamp_min(0)), search.elite[:, 0])
