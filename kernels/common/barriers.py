"""Named barriers, mbarriers, and the order between kernels.

Inline PTX here is for the predicated forms, and for a wait without the DSL's suspend-time hint.
"""

from enum import IntEnum

import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64

from .hardware import WARPGROUP_THREADS
from .ptx import emit, guarded
from .typing import Condition, Index, SharedAddress

BARRIER_BYTES = 8
FILL_ARRIVALS = 2 * WARPGROUP_THREADS  # of an mbarrier that a warpgroup fills: two for each thread
NAMED_BARRIERS = 16


class NamedBarriers(IntEnum):
    """The base of a kernel's enum of its named barriers. Barrier 0 is `sync_threads`'.

    Where each warpgroup needs its own, list them in a row, and add the warpgroup's index to the first.
    """

    def __init__(self, number: int) -> None:
        assert 0 < number < NAMED_BARRIERS, f"a block has no named barrier {number}"


def _pointer(barrier: SharedAddress) -> cute.Pointer:
    return cute.make_ptr(Int64, barrier, AddressSpace.smem, assumed_align=BARRIER_BYTES)


def init(barrier: SharedAddress, arrivals: int, when: Condition = True) -> None:
    emit(guarded(1, f"mbarrier.init.shared.b64 [$0], {arrivals};"), barrier, when)


def publish() -> None:
    """Make initialised mbarriers visible to TMA and to the whole block."""
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()


def arrive(barrier: SharedAddress, when: Condition = True, *, count: int = 1) -> None:
    """Each thread arrives for its own accesses. One lane for a warp is no faster, and fails racecheck."""
    emit(guarded(1, f"mbarrier.arrive.shared.b64 _, [$0], {count};"), barrier, when)


def expect_bytes(barrier: SharedAddress, count: Index, *, arrives: bool) -> None:
    """Hold the phase open until TMA has delivered `count` more bytes."""
    expect = cute.arch.mbarrier_arrive_and_expect_tx if arrives else cute.arch.mbarrier_expect_tx
    expect(_pointer(barrier), count)


def arrive_after_copies(barrier: SharedAddress) -> None:
    """Arrive twice: now, for this thread's stores, and when its cp.async copies have landed."""
    # The form that counts no arrival of its own is one that compute-sanitizer's synccheck miscounts.
    cute.arch.cp_async_mbarrier_arrive_noinc(_pointer(barrier))
    arrive(barrier)


def wait(barrier: SharedAddress, phase: Index) -> None:
    """Wait for the phase of this parity to end. On a fresh mbarrier, phase 1 has ended."""
    poll = "mbarrier.try_wait.parity.shared.b64 p, [$0], $1;"
    emit(f"{{ .reg .pred p; again: {poll} @!p bra again; }}", barrier, phase)


def sync_named(name: Index, threads: int, when: Condition = True) -> None:
    """Wait at a named barrier, from 1 to 15, until `threads` threads have synced or arrived."""
    emit(guarded(1, f"bar.sync $0, {threads};"), name, when)


def arrive_named(name: Index, threads: int, when: Condition = True) -> None:
    emit(guarded(1, f"bar.arrive $0, {threads};"), name, when)


def any_in_warpgroup(name: Index, condition: Condition) -> Int32:
    """1 if `condition` holds in any thread of the warpgroup that meets at this named barrier, or else 0."""
    reduction = f"bar.red.or.pred p, $1, {WARPGROUP_THREADS}, p;"
    text = f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; {reduction} selp.b32 $0, 1, 0, p; }}"
    return emit(text, name, condition, returns=[Int32])[0]


def fence_async() -> None:
    """Order the ordinary accesses to shared memory that this thread has seen before TMA's or wgmma's.

    Copies that completed on an mbarrier need none.
    """
    cute.arch.fence_proxy("async.shared", space="cta")


def wait_for_prior_grid(pdl: bool = True) -> None:
    """Under programmatic dependent launch, a kernel calls this before it touches global memory."""
    if pdl:
        cute.arch.griddepcontrol_wait()


def launch_dependents(pdl: bool = True) -> None:
    """Let the next kernel take free SMs from now on, and not only once this one ends."""
    if pdl:
        cute.arch.griddepcontrol_launch_dependents()
