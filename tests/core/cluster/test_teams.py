"""Placement among teams: shares, lending, the choice of victims, and filling gaps."""

import itertools
from collections import Counter

import pytest

from rayflow.core.cluster.placement import TURN_SECONDS, Placement
from rayflow.core.cluster.team_usage import HALF_LIFE_SECONDS
from rayflow.core.cluster.workers import Unsaved, Worker
from rayflow.model.protocol.cluster import ACCELERATOR_LABEL, NodeInfo, SchedulingClass, Tenant, WorkerReady
from rayflow.model.resources import ResourceRequest
from rayflow.model.teams import Quota, Team

GRACE = 60


def work(team=None, gpus=1, *, user=None, priority=0, preemptible=True, timeout=None, **request):
    tenant = Tenant(team, user, priority, preemptible, timeout)
    return SchedulingClass("ray", ResourceRequest(num_gpus=gpus, **request), tenant=tenant)


class Cluster:
    def __init__(self, *nodes, **teams):
        """A node is a number of GPUs or a pair with their type, and a team a share, a `Quota` or those by type."""
        self.placement, self.now = Placement(map(str, itertools.count()), GRACE), 1000
        pairs = (node if isinstance(node, tuple) else (node, "H100") for node in nodes)
        infos = [
            NodeInfo(str(n), {"CPU": 8, "GPU": gpus}, {ACCELERATOR_LABEL: kind}) for n, (gpus, kind) in enumerate(pairs)
        ]
        self.placement.set_nodes("ray", infos)
        self.set_teams(**teams)

    def set_teams(self, **teams):
        self.placement.quotas.set_teams(
            Team(name, by_type=terms)
            if isinstance(terms, dict)
            else Team(name, terms if isinstance(terms, Quota) else Quota(terms))
            for name, terms in teams.items()
        )

    def plan(self, *demand):
        plan = self.placement.plan([one if isinstance(one, tuple) else (one, 1) for one in demand], self.now)
        for worker in plan.start:
            worker.ready, worker.unsaved = WorkerReady(), Unsaved(self.now)
        return plan

    def start(self, sched_class, count=1):
        workers = self.plan((sched_class, count)).start
        assert len(workers) == count * sched_class.request.processes
        return workers

    def end(self, *workers):
        for worker in workers:
            self.placement.remove(worker)


def by_team(workers):
    return Counter(worker.sched_class.tenant.team for worker in workers)


def test_shares_are_met_first_and_the_rest_is_lent_by_weight():
    cluster = Cluster(8, 4, a=Quota(0, weight=3), b=Quota(0), c=4)
    plan = cluster.plan((work("a", priority=99), 20), (work("b"), 20), (work("c"), 4))
    assert by_team(plan.start) == {"a": 6, "b": 2, "c": 4}


def test_a_team_that_has_borrowed_much_lately_is_lent_less_until_that_fades():
    cluster = Cluster(8, a=0, b=0)
    workers = cluster.start(work("a"), 4)
    cluster.now += 5 * HALF_LIFE_SECONDS
    cluster.plan()
    for hours, expected in ((0, {"a": 2, "b": 6}), (20, {"a": 4, "b": 4})):
        cluster.end(*workers)
        cluster.now += hours * 3600
        workers = cluster.plan((work("a"), 8), (work("b"), 8)).start
        assert by_team(workers) == expected


def test_a_ceiling_holds_by_type_and_in_all_and_the_cluster_grows_for_no_more():
    cluster = Cluster((4, "H100"), (1, "A100"))
    cluster.placement.quotas.set_teams([Team("a", Quota(0, 5), {"H100": Quota(0, 2)})])
    plan = cluster.plan((work("a"), 9))
    assert (Counter(worker.node_id for worker in plan.start), plan.unmet) == ({"0": 2, "1": 1}, {work("a"): 2})
    plan = cluster.plan(large := work("a", 4))
    assert (plan.unmet, plan.over_quota[large].is_alone) == ({}, True)


def test_within_a_team_priority_decides_and_then_users_take_turns():
    plan = Cluster(6).plan(
        (work(user="ann"), 9),
        (work(user="ann", num_cpus=1), 9),
        (work(user="bob"), 9),
        (work(user="eve", priority=1), 2),
    )
    assert Counter(worker.sched_class.tenant.user for worker in plan.start) == {"eve": 2, "ann": 2, "bob": 2}


def test_work_that_cannot_be_preempted_gets_only_its_share_and_what_is_in_none():
    cluster = Cluster(8, a=2, b=4)
    plan = cluster.plan((work("a", preemptible=False), 9), (work(None, preemptible=False), 9))
    assert (len(plan.start), plan.unmet) == (4, {})
    cluster.start(work("a"), 4)
    plan = cluster.plan((work("b", preemptible=False), 4))
    assert len(plan.preempt) == 4 and all(worker.sched_class.tenant.is_preemptible for worker in plan.preempt)


def test_an_owner_takes_back_its_share_once_and_no_more_and_then_gets_the_room():
    cluster, borrower, owner = Cluster(4, a=2, b=2), work("a", priority=99), work("b")
    cluster.start(borrower, 4)
    victims = cluster.plan((borrower, 5), (owner, 9)).preempt
    assert len(victims) == 2 and "the team b took back its share" in victims[0].notice
    assert cluster.plan((borrower, 5), (owner, 9)).preempt == []
    cluster.end(*victims)
    plan = cluster.plan((borrower, 7), (owner, 9))
    assert (by_team(plan.start), plan.preempt) == ({"b": 2}, [])


def test_a_share_of_a_type_is_taken_back_even_from_a_share_of_any_type():
    cluster = Cluster((2, "H100"), (2, "A100"), a=2, b={"H100": Quota(2)})
    assert len(cluster.plan((work("a", accelerator_type="H100", preemptible=False), 2)).start) == 0
    held = cluster.start(work("a", accelerator_type="H100"), 2)
    assert set(cluster.plan((work("b", accelerator_type="H100"), 2)).preempt) == set(held)


@pytest.mark.parametrize(
    ("unsaved", "expected"),
    [
        ([Unsaved(0), Unsaved(990)], 1),
        # The first has just saved, and will not again in time. The second is about to.
        ([Unsaved(999, True, 600), Unsaved(992, True, 10)], 1),
        ([Unsaved(900, True, 600), Unsaved(500, True, 10)], 0),
    ],
)
def test_the_victim_is_the_one_that_loses_least(unsaved, expected):
    cluster = Cluster(1, 1, a=0, b=1)
    workers = cluster.start(work("a"), 2)
    for worker, state in zip(workers, unsaved, strict=True):
        worker.unsaved = state
    assert cluster.plan(work("b")).preempt == [workers[expected]]


def test_a_team_loses_its_least_urgent_work_first_and_keeps_its_share_if_it_can():
    cluster = Cluster(4, a=2, b=2)
    _, (urgent,), (usual,) = (cluster.start(one) for one in (work("a", 2), work("a", priority=1), work("a")))
    urgent.unsaved, usual.unsaved = Unsaved(999), Unsaved(0)
    cluster.set_teams(a=3, b=1)
    assert cluster.plan(work("b")).preempt == [usual]


def test_nothing_is_preempted_unless_that_lets_the_request_start():
    cluster = Cluster(2, 2, a=2, b=2)
    for node, preemptible in itertools.product("01", (False, True)):
        worker = Worker(f"{node}{preemptible}", work("a", preemptible=preemptible), node, started_at=0)
        cluster.placement.add(worker)
    assert cluster.plan(work("b", 2)).preempt == []


@pytest.mark.parametrize(("other_type", "moves"), [("H100", 1), ("A100", 0)])
def test_small_work_within_a_share_moves_for_an_owners_large_request_if_it_can_go_on_elsewhere(other_type, moves):
    cluster, small = Cluster(2, (2, other_type), a=2, b=2), work("a", accelerator_type="H100")
    for node, sched_class in enumerate([small, work("a", preemptible=False)]):
        cluster.placement.add(Worker(f"w{node}", sched_class, str(node), ready=WorkerReady(), started_at=0))
    victims = cluster.plan(work("b", 2)).preempt
    assert len(victims) == moves
    cluster.end(*victims)
    assert len(cluster.plan((small, moves), work("b", 2)).start) == 2 * moves


def test_a_gang_goes_whole_and_a_gang_gets_room_on_several_nodes():
    cluster = Cluster(2, 2, a=1, b=3)
    gang = cluster.start(work("a", num_workers=4))
    assert cluster.plan(work("b")).preempt == gang
    cluster.end(*gang)
    cluster.start(work("a"), 4)
    assert len(cluster.plan(work("b", num_workers=3)).preempt) == 3


def test_a_higher_priority_preempts_only_its_own_teams_work_even_at_a_ceiling():
    cluster = Cluster(8, a=Quota(1, 1), b=1)
    (own,), _ = cluster.start(work("a")), cluster.start(work("b"), 3)
    assert cluster.plan(work("a"), work("a", user="bob")).preempt == []
    plan = cluster.plan((work("a", priority=1), 3))
    assert (plan.preempt, plan.start) == ([own], [])


def test_what_a_priority_has_freed_goes_to_it_and_not_to_another_borrower():
    cluster, urgent = Cluster(4, a=0, b=0), work("a", priority=1)
    cluster.start(work("a"), 4)
    cluster.end(*cluster.plan(work("b"), urgent).preempt)
    assert [worker.sched_class for worker in cluster.plan(work("b"), urgent).start] == [urgent]


def test_a_priority_may_take_its_teams_lower_work_and_a_loan_together():
    cluster = Cluster(4, a=4, b=0)
    workers = cluster.start(work("a"), 2) + cluster.start(work("b"), 2)
    assert set(cluster.plan(work("a", 4, priority=1)).preempt) == set(workers)


def test_an_owner_that_lacks_cpus_preempts_what_holds_them():
    cluster = Cluster(2, a=0, b=1)
    hog = cluster.start(work("a", 0, num_cpus=8))
    assert cluster.plan(work("b", num_cpus=1)).preempt == hog


def test_a_new_leader_preempts_nothing_until_it_has_heard_who_has_notice():
    cluster = Cluster(2, a=0, b=1)
    adopted = [Worker(str(device), work("a"), "0", (device,), ready=WorkerReady()) for device in range(2)]
    for worker in adopted:
        cluster.placement.add(worker)
    assert cluster.plan(work("b")).preempt == []
    adopted[0].unsaved, adopted[1].unsaved = Unsaved(999), Unsaved(0)
    cluster.placement.preempt(adopted[1], "An earlier leader's notice")
    plan = cluster.plan(work("b"))
    assert (plan.preempt, plan.awaited) == ([], {work("b"): {adopted[1]}})


def test_a_worker_is_handed_over_as_its_attempt_ends_until_the_teams_are_level():
    cluster, demand = Cluster(2, 2, a=0, b=0), [(work("a"), 9), (work("b"), 9)]
    workers = cluster.start(work("a"), 4)
    cluster.now += TURN_SECONDS + 1
    kept = []
    for worker in workers:
        cluster.plan(*demand)
        if cluster.placement.set_idle(worker, cluster.now):
            cluster.placement.set_busy(worker)
            kept.append(worker)
        else:
            cluster.end(worker)
    assert len(kept) == 2


def test_preemptible_work_fills_a_gap_and_goes_when_the_large_request_can_start():
    cluster, large, small = Cluster(2), work(gpus=2, preemptible=False), work()
    (blocker,) = cluster.start(work(preemptible=False))
    (filler,) = cluster.plan(large, (small, 5)).start
    assert cluster.plan(large, (small, 4)).preempt == []
    cluster.end(blocker)
    plan = cluster.plan(large, (small, 4))
    assert (plan.preempt, plan.start) == ([filler], [])
    cluster.end(filler)
    assert [worker.sched_class for worker in cluster.plan(large, (small, 5)).start] == [large]


@pytest.mark.parametrize(
    ("blocker_ends_in", "timeout", "fills"), [(100, 60, 1), (100, 200, 0), (None, 1, 0), (100, None, 0)]
)
def test_other_work_fills_a_gap_only_if_its_timeout_ends_in_time(blocker_ends_in, timeout, fills):
    cluster = Cluster(2)
    (blocker,) = cluster.start(work(preemptible=False))
    blocker.ends_by = blocker_ends_in and cluster.now + blocker_ends_in
    assert len(cluster.plan(work(gpus=2), work(preemptible=False, timeout=timeout)).start) == fills


def test_a_node_that_is_held_for_a_borrower_is_not_held_against_an_owner():
    cluster = Cluster(4, a=1, b=2)
    cluster.start(work("c", preemptible=False))
    plan = cluster.plan(work("a", 4), (work("b", preemptible=False), 2))
    assert by_team(plan.start) == {"b": 2}


@pytest.mark.parametrize(("priority", "passing"), [(0, 2), (1, 0)])
def test_a_teams_small_work_passes_its_large_request_only_while_older_work_blocks_that(priority, passing):
    cluster, small = Cluster(8, a=Quota(0, 2)), work("a", preemptible=False)
    large, running, passed = work("a", 2, priority=priority, preemptible=False), cluster.start(small, 2), 0
    for _ in range(9):
        started = cluster.plan(large, (small, 5)).start
        if any(worker.sched_class == large for worker in started):
            break
        running, passed, cluster.now = running + started, passed + len(started), cluster.now + 10
        if cluster.placement.set_idle(worker := running.pop(0), cluster.now):
            cluster.placement.set_busy(worker)
            running, passed = [*running, worker], passed + 1
        else:
            cluster.end(worker)
    assert (running, passed) == ([], passing)


@pytest.mark.parametrize("terms", [Quota(1, 1), Quota(1)])
def test_a_child_borrows_its_parents_gpu_within_the_teams_limits(terms):
    cluster, firm = Cluster(4, a=terms, b=3), work("a", preemptible=False)
    others = cluster.start(work("b"), 2)
    (parent,) = cluster.start(firm)
    cluster.end(*others)
    cluster.placement.set_waiting(parent, "family")
    children = cluster.plan((SchedulingClass("ray", firm.request, family="family", tenant=firm.tenant), 3)).start
    assert [child.devices for child in children] == [parent.devices]


def test_a_large_request_keeps_its_node_though_the_team_that_empties_it_then_borrows_less():
    cluster = Cluster(2, a=0, b=0)
    large, small = work("b", 2), work("a", 0.25, preemptible=False)
    blockers = cluster.start(work("a", preemptible=False))
    assert cluster.plan(large, small).start == []
    cluster.end(*blockers)
    assert by_team(cluster.plan(large, small).start) == {"b": 1}


def test_a_large_request_keeps_its_node_from_a_user_who_holds_less_but_not_from_a_priority():
    for priority, expected in ((0, "ann"), (1, "bob")):
        cluster, large = Cluster(1, 2), work(gpus=2, user="ann")
        cluster.start(work(user="ann", preemptible=False))
        blockers = cluster.start(work(user="bob", preemptible=False), 2)
        cluster.plan(large)
        cluster.end(*blockers)
        (started,) = cluster.plan(large, work(user="bob", priority=priority, preemptible=False)).start
        assert started.sched_class.tenant.user == expected


@pytest.mark.parametrize("other_type", ["H100", "A100"])
def test_a_sweep_at_its_teams_ceiling_gives_the_same_users_other_work_a_turn(other_type):
    cluster = Cluster((2, "H100"), (2, "A100"), a=Quota(2, 2))
    sweep, other = work("a", accelerator_type="H100"), work("a", num_cpus=1, accelerator_type=other_type)
    worker, _ = cluster.start(sweep, 2)
    cluster.plan(other, (sweep, 9))
    assert cluster.placement.set_idle(worker, cluster.now)
    cluster.placement.set_busy(worker)
    assert not cluster.placement.set_idle(worker, cluster.now + TURN_SECONDS + 1)


def test_a_users_requests_take_turns_on_a_node_that_is_held_for_another_team():
    cluster = Cluster(4, a=4, b=Quota(0, weight=9))
    (worker,) = cluster.start(sweep := work("a", 4))
    cluster.plan(work("b"), work("a", 0.5), sweep)
    assert not cluster.placement.set_idle(worker, cluster.now + TURN_SECONDS + 1)


def test_a_large_request_holds_its_teams_ceiling_on_the_types_that_it_cannot_use_too():
    cluster = Cluster((2, "H100"), (2, "A100"), a=Quota(0, 2))
    small = work("a", preemptible=False, accelerator_type="A100")
    cluster.start(work("a", preemptible=False, accelerator_type="A100", priority=1))
    assert cluster.plan(work("a", 2, accelerator_type="H100", priority=1), small).start == []


def test_a_team_uses_its_share_while_another_owner_keeps_its_large_request_waiting():
    cluster, large, small = Cluster(4, a=2, b=2), work("a", 4), work("a", preemptible=False)
    cluster.start(work("b"), 2)
    assert [worker.sched_class for worker in cluster.plan(large, small).start] == [small]


@pytest.mark.parametrize("named", [{}, {"accelerator_type": "H100"}])
def test_a_share_of_a_type_grows_a_cluster_that_has_none_and_a_ceiling_of_it_does_not(named):
    cluster = Cluster(0, a={"H100": Quota(8)}, b={"H100": Quota(0, 0)})
    owner = work("a", preemptible=False, **named)
    assert cluster.plan(owner, work("b", accelerator_type="H100")).unmet == {owner: 1}
