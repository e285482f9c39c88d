"""The turns of paged attention's warpgroups on SM90, run on the CPU in every order that a block could take.

A GPU shows a fault here only when one warp stalls for long. Only Q's buffer is assumed to order them: an
item starts once every warpgroup has started the one before. So the result holds for a ring of any depth.
"""

import importlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.compiler

START, ARRIVE, WAIT = "start", "arrive", "wait"


@pytest.fixture
def turns(monkeypatch):
    module = importlib.import_module("jitattn.kernels.paged_attention.turns")
    monkeypatch.setattr(module, "ptx", SimpleNamespace(select=lambda *x: np.where(*x)[()]))
    return module


def program(turns, group, items):
    """What a warpgroup does for items of so many rows and rounds of turns. A sync arrives, and then waits."""
    steps = []

    def recorder(*kinds):
        return lambda name, threads, when: steps.extend((kind, int(name)) for kind in kinds if when)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(turns.barriers, "arrive_named", recorder(ARRIVE))
        patch.setattr(turns.barriers, "sync_named", recorder(ARRIVE, WAIT))
        for number, (rows, rounds) in enumerate(np.int32(items)):
            steps.append((START, number))
            if group * turns.GROUP_ROWS < rows:
                mine = turns.Turns.of(np.int32(group), rows)
                mine.open(more=rounds > 0)
                for done in range(rounds):
                    mine.take()
                    mine.pass_on(more=done + 1 < rounds)
    return steps


def fault(programs):
    """Search every state: the place of each warpgroup, and who has arrived at each half-full barrier."""
    start = ((0,) * len(programs), frozenset())
    seen, pending = {start}, [start]
    while pending:
        places, arrivals = pending.pop()
        successors = []
        for group, (steps, place) in enumerate(zip(programs, places, strict=True)):
            if place == len(steps):
                continue
            (kind, name), after = steps[place], arrivals
            if kind == START and name:
                if any((START, name - 1) not in x[:at] for x, at in zip(programs, places, strict=True)):
                    continue
            elif kind == WAIT and (name, group) in arrivals:
                continue
            elif kind == ARRIVE:
                if (name, group) in arrivals:
                    return f"warpgroup {group} arrives twice at barrier {name}"
                partner = {x for x in arrivals if x[0] == name}
                after = arrivals - partner if partner else arrivals | {(name, group)}
            successors.append(((*places[:group], place + 1, *places[group + 1 :]), after))
        if not successors and (arrivals or places != tuple(map(len, programs))):
            return f"the block stops at {places}, with {set(arrivals)} arrived"
        pending += set(successors) - seen
        seen.update(successors)
    return None


def faults(turns, warpgroups, count):
    kinds = [(64 * groups, rounds) for groups in range(1, warpgroups + 1) for rounds in range(3)]
    found = {
        items: fault([program(turns, group, items) for group in range(warpgroups)])
        for items in itertools.product(kinds, repeat=count)
    }
    return {items: text for items, text in found.items() if text}


@pytest.mark.parametrize("warpgroups", [2, 3])
def test_no_order_of_the_warpgroups_hangs_any_three_items(turns, warpgroups):
    assert faults(turns, warpgroups, 3) == {}


def test_the_search_finds_the_fault_of_shared_barriers(turns, monkeypatch):
    monkeypatch.setattr(turns, "Barrier", SimpleNamespace(TURN_OF_TWO_0=2, TURN_OF_THREE_0=2))
    assert ((128, 1), (192, 1)) in faults(turns, 3, 2)
