"""Random teams' work on a mixed cluster, under preemptions and changes of leader, checked after each step.

The checks read what the executor's workers run and what the rows say, and nothing of placement's.
"""

import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from unittest import mock

import pytest

from rayflow.core.cluster import placement
from rayflow.model.dag_spec import FixedLength
from rayflow.model.protocol.cluster import ACCELERATOR_LABEL, NodeInfo, Saves
from rayflow.model.resources import ExecutionPolicy, ResourceRequest
from tests.core.harness import task
from tests.scheduler.fake_executor import HOLD, succeed

SEEDS = range(int(os.environ.get("SIMULATIONS", 40)) // 10)
STEPS = 40
NODES = {"one": ("H100", 2), "two": ("H100", 2), "three": ("A100", 4)}
REQUESTS = [
    ResourceRequest(num_gpus=1),
    ResourceRequest(num_gpus=0.5),
    ResourceRequest(num_gpus=2),
    ResourceRequest(num_gpus=1, accelerator_type="H100"),
    ResourceRequest(num_gpus=1, num_workers=3),
]
# The shares of any type of three teams, and the third's of H100s.
SHARES = [(4, 4, 0, 0), (3, 2, 1, 0), (3, 3, 0, 2), (2, 2, 2, 1)]


class Crash(Exception):
    pass


class World:
    def __init__(self, scheduler, seed):
        self.scheduler, self.random = scheduler, random.Random(seed)
        executor = scheduler.executor
        executor.nodes = [
            NodeInfo(name, {"CPU": 8, "GPU": gpus}, {ACCELERATOR_LABEL: kind}) for name, (kind, gpus) in NODES.items()
        ]
        executor.saves, executor.behaviour["t"] = Saves(1, 5), HOLD
        scheduler.restart()
        *shares, self.h100_share = self.random.choice(SHARES)
        self.shares = dict(zip("abc", shares, strict=True))
        self.ceilings = {name: self.random.choice([None, None, 5]) for name in self.shares}
        for name, share in self.shares.items():
            scheduler.set_team(name, gpus=share, max_gpus=self.ceilings[name], weight=self.random.choice([1, 3]))
        self.h100_ceiling = self.random.choice([None, 2])
        scheduler.set_team("c", "H100", gpus=self.h100_share, max_gpus=self.h100_ceiling)
        # By run: its team, its task and its priority.
        self.runs = {}
        # At the last check: the attempts that were held, and those of them that had notice.
        self.held, self.told = [], set()

    def submit(self):
        pick = self.random.choice
        spec = task(
            "t",
            request=pick(REQUESTS),
            policy=ExecutionPolicy(preemptible=pick([True, True, False])),
            expansion=FixedLength(pick([1, 2, 6])),
        )
        self.scheduler.deploy(dag_id := f"dag_{len(self.runs)}", spec)
        team, priority = pick([*self.shares, *self.shares, None]), pick([0, 0, 0, 5])
        with mock.patch.object(self.scheduler, "settle", self.scheduler.step):
            self.runs[self.scheduler.trigger_for(dag_id, team, pick(["ann", "bob"]), priority).id] = (
                team,
                spec,
                priority,
            )

    def finish_one(self):
        if held := self.scheduler.held():
            one = self.random.choice(held)
            for rank in (other for other in held if other.order.lead_id == one.order.lead_id):
                rank.end(succeed())

    def save_one(self):
        if told := [one for one in self.scheduler.held() if one.worker.notice]:
            self.random.choice(told).save()

    def let_grace_end(self):
        self.scheduler.clock.shift(61)

    def change_leader(self):
        moment = self.random.choice(["_commit", "_act"])
        with mock.patch.object(self.scheduler.leader, moment, side_effect=Crash), suppress(Crash):
            self.scheduler.step()
        self.scheduler.restart()

    def submit_and_change_leader(self):
        self.submit()
        self.change_leader()

    def come_to_rest(self):
        """With nothing new, the preemptions must end."""
        for _ in range(6):
            self.scheduler.settle()
            self.check_limits()
            if not (told := [one for one in self.scheduler.held() if one.worker.notice]):
                return
            for one in told:
                one.save()
        pytest.fail("It thrashes")

    def gpus(self, attempts):
        """By team and type."""
        held = defaultdict(Counter)
        for one in attempts:
            team, spec, _ = self.runs[one.run.id]
            held[team][NODES[one.worker.node][0]] += spec.request.num_gpus
        return held

    def beyond_typed(self, team, held):
        return held.total() - (min(held["H100"], self.h100_share) if team == "c" else 0)

    def check_limits(self):
        held, load = self.scheduler.held(), Counter()
        for one in held:
            _, spec, _ = self.runs[one.run.id]
            load.update({(one.worker.node, at): min(spec.request.num_gpus, 1) for at in one.worker.spec.devices})
            assert spec.policy.preemptible or not one.worker.notice
        assert max(load.values(), default=0) <= 1
        gpus = self.gpus(held)
        assert all(gpus[team].total() <= ceiling for team, ceiling in self.ceilings.items() if ceiling)
        assert gpus["c"]["H100"] <= (self.h100_ceiling or 4)
        firm = self.gpus(one for one in held if not self.runs[one.run.id][1].policy.preemptible)
        beyond = sum(max(self.beyond_typed(team, firm[team]) - self.shares.get(team, 0), 0) for team in firm)
        assert beyond <= 8 - sum(self.shares.values()) - self.h100_share

    def check_victims(self):
        """A team from which a share is taken back held more than its own, with the room that is being made for it."""
        held = self.scheduler.held()
        gpus = self.gpus({*held, *self.held})
        for number, (team, spec, _) in enumerate(self.runs.values()):
            if any(f"for dag_{number}.t " in (one.worker.notice or "") for one in held):
                gpus[team]["to come"] += spec.request.num_gpus * spec.request.processes
        for one in (one for one in held if "took back" in (one.worker.notice or "") and one not in self.told):
            team = self.runs[one.run.id][0]
            is_promised_by_type = self.h100_share and NODES[one.worker.node][0] == "H100"
            assert is_promised_by_type or self.beyond_typed(team, gpus[team]) > self.shares.get(team, 0)
        self.held, self.told = held, {one for one in held if one.worker.notice}

    def check_owners(self):
        """A request within its team's share waits only while work is being preempted, or if none could be for it."""
        held = self.scheduler.held()
        if any(one.worker.notice for one in held):
            return
        gpus, waiting = self.gpus(held), defaultdict(set)
        for row in self.scheduler.rows("task_instance", state="scheduled"):
            team, spec, _ = self.runs[row.run]
            waiting[team].add(spec.request)
        owed = [
            (team, request)
            for team, requests in waiting.items()
            for request in requests
            if self.is_owed(team, request, gpus[team])
            # A larger request of the team's own may be holding the share.
            and request.num_gpus * request.processes == max(one.num_gpus * one.processes for one in requests)
        ]
        # One owner's request may be holding a node against another's, so it is enough that one cannot start.
        assert not (owed and all(self.could_start(team, request, gpus) for team, request in owed)), owed

    def is_owed(self, team, request, held):
        asked = request.num_gpus * request.processes
        if request.accelerator_type:
            is_below_ceiling = held.total() + asked <= (self.ceilings["c"] or 8)
            return team == "c" and held["H100"] + asked <= self.h100_share and is_below_ceiling
        return team is not None and held.total() + asked <= self.shares[team]

    def could_start(self, team, request, gpus):
        """Whether enough whole devices are free, or hold only preemptible work that others have on loan."""
        on_device = defaultdict(list)
        for one in self.scheduler.held():
            for device in one.worker.spec.devices:
                on_device[one.worker.node, device].append(self.runs[one.run.id])
        # The H100s that are promised by type are of no use to other shares, so this looks at the rest.
        kinds = {request.accelerator_type} if request.accelerator_type else {"A100", not self.h100_share and "H100"}
        nodes = [name for name, (kind, _) in NODES.items() if kind in kinds]
        for group in [nodes] if request.num_workers else [[node] for node in nodes]:
            loans = {
                other: self.beyond_typed(other, gpus[other]) - self.shares.get(other, 0) for other in (*"abc", None)
            }
            found = 0
            for holders in (on_device[node, device] for node in group for device in range(NODES[node][1])):
                is_lent = len(holders) == 1 and holders[0][0] not in (team, "c") and holders[0][1].policy.preemptible
                if is_lent and loans[holders[0][0]] > 0:
                    loans[holders[0][0]] -= holders[0][1].request.num_gpus * holders[0][1].request.processes
                    found += 1
                found += not holders
            if found >= max(request.num_gpus, 1) * request.processes:
                return True
        return False

    def finish(self):
        """Once all teams may have everything, each task must end well, and no preemption has cost it anything."""
        for name in self.shares:
            self.scheduler.set_team(name, gpus=0, max_gpus=None)
        self.scheduler.set_team("c", "H100", gpus=0, max_gpus=None)
        while held := self.scheduler.held():
            for one in held:
                one.end(succeed())
            self.scheduler.settle()
        # A gang that a leader queues as it ends never starts, and that does cost a rerun.
        lost = Counter((row.run, row.map_index) for row in self.scheduler.rows("attempt", cause="node_lost"))
        for row in self.scheduler.rows("task_instance"):
            assert (row.state, row.try_number, row.reruns) == ("success", 1, lost[row.run, row.map_index])


ACTIONS = [World.submit] * 3 + [World.finish_one] * 5 + [World.save_one] * 2 + [World.come_to_rest] * 2
ACTIONS += [World.let_grace_end, World.change_leader, World.change_leader, World.submit_and_change_leader]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_device_is_overdrawn_no_ceiling_passed_and_no_owner_starved(scheduler, seed, monkeypatch):
    if seed % 2:
        # As with a long queue, which every other pass then leaves out.
        for name, value in {"MANY_REQUESTS": 0, "REST_SECONDS": 3600, "LONGEST_REST": 3600}.items():
            monkeypatch.setattr(placement, name, value)
    world = World(scheduler, seed)
    for _ in range(STEPS):
        world.random.choice(ACTIONS)(world)
        world.check_limits()
        scheduler.settle()
        scheduler.settle()
        world.check_limits()
        world.check_victims()
        world.check_owners()
    world.finish()
