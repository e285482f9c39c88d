"""tcgen05 on SM100: products of one block, or of a pair, with their accumulators in tensor memory.

An address in tensor memory is lane << 16 | column. A warp reaches only the 32 lanes of its quarter, warp %
4. It moves 16 of them at a time, in the layout of `fragments`, so that its registers look like those of
mma.sync. A product of 128 rows fills all lanes. One of 64 rows fills the lower or the upper 16 of each
quarter.

A pair is a cluster of two `blocks`, whose first, the leader, starts the products of both. Of 128 rows, each
block has 64, twice over: lanes 0 to 63 are multiplied by the leader's half of the right operand's columns,
and lanes 64 to 127 by the other block's. So an accumulator takes half as many columns as it has.

Every function is for a whole warp. The waits and fences are built in: a load or a store is complete when it
returns, and `wait` and `signal` order tensor memory as well as shared memory.
"""

from collections.abc import Sequence
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import barriers, memory, ptx
from ..common.hardware import thread_index
from ..common.ptx import emit, guarded, operand_list
from ..common.typing import Condition, Index, Register, SharedAddress
from .panels import DESCRIPTOR_HIGH, Shared

TensorAddress: TypeAlias = Int32
Held = tuple[TensorAddress, int]  # one step of a left operand: an address, and the columns to add to it

COLUMNS = 512
UPPER_LANES = 16 << 16
_DESCRIPTOR_HIGH = DESCRIPTOR_HIGH | 1 << 14  # version 1
_FORMATS = {"fp16": 0, "bf16": 1, "fp8": 0, "e5m2": 1}
# A commit covers the products of its own thread, and `elect.sync` always picks the same one.
_ELECT = ".reg .pred leads; elect.sync _|leads, -1;"


def allocate(result: SharedAddress, blocks: int = 1) -> None:
    """Take all of tensor memory, and store its address at `result` in shared memory. One warp a block."""
    emit(f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [$0], {COLUMNS};", result)
    emit(f"tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;")


def publish(result: SharedAddress) -> TensorAddress:
    """`barriers.publish`, after one warp's `allocate`. Returns the address of tensor memory."""
    emit("tcgen05.fence::before_thread_sync;")
    barriers.publish()
    emit("tcgen05.fence::after_thread_sync;")
    return ptx.uniform(memory.load(result)[0])


def free(base: TensorAddress, blocks: int = 1) -> None:
    emit(f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 $0, {COLUMNS};", base)


def sync_pair() -> None:
    """Wait for all threads of both blocks."""
    cute.arch.sync_warp()
    emit("tcgen05.fence::before_thread_sync;")
    emit("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")
    emit("tcgen05.fence::after_thread_sync;")


def wait(barrier: SharedAddress, phase: Index) -> None:
    barriers.wait(barrier, phase)
    cute.arch.sync_warp()
    emit("tcgen05.fence::after_thread_sync;")


def signal(barrier: SharedAddress) -> None:
    """Arrive, for this thread's loads and stores."""
    emit("tcgen05.fence::before_thread_sync;")
    barriers.arrive(barrier)


def signal_leader(barrier: SharedAddress, when: Condition = True) -> None:
    """`signal`, at the leader's mbarrier. It hands over no ordinary stores, which would need a slow fence."""
    emit("tcgen05.fence::before_thread_sync;")
    arrive = guarded(1, "mbarrier.arrive.shared::cluster.b64 _, [there];")
    emit(f"{{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, 0; {arrive} }}", barrier, when)


def commit_to_pair(barrier: SharedAddress) -> None:
    """The leader's `commit`, which arrives in both blocks."""
    text = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
    emit(f"{{ .reg .b16 both; mov.b16 both, 3; {_ELECT} @leads {text} [$0], both; }}", barrier)


def commit(barrier: SharedAddress, when: Condition = True) -> None:
    """Arrive once, when all the products that this warp has started are complete."""
    text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"
    emit(f"{{ {_ELECT} setp.ne.and.b32 leads, $1, 0, leads; @leads {text} }}", barrier, when)


def load(at: TensorAddress, columns: int) -> list[Float32]:
    """16 rows of an accumulator."""
    count = columns // 2
    text = f"tcgen05.ld.sync.aligned.16x256b.x{columns // 8}.b32 {operand_list(0, count)}, [${count}];"
    return emit(f"{text} tcgen05.wait::ld.sync.aligned;", at, returns=[Float32] * count)


def store(at: TensorAddress, values: Sequence[Float32]) -> None:
    """The inverse of `load`, for rare paths.

    No kernel known to be right stores that layout to the upper 16 lanes, so it goes by way of `store_a`'s:
    of eight columns, lane t of four trades 2t and 2t + 1 for t and t + 4.
    """
    lane = thread_index()
    source, is_low, is_even = (lane & 1) * 2 + (lane >> 1 & 1), (lane & 2) == 0, (lane & 1) == 0

    def traded(x: Float32, y: Float32) -> tuple[Register, Register]:
        first = ptx.shuffle(ptx.select(is_low, x, y), source, width=4)
        second = ptx.shuffle(ptx.select(is_low, y, x), source ^ 2, width=4)
        return ptx.select(is_even, first, second), ptx.select(is_even, second, first)

    words: list[Register] = []
    for i in range(0, len(values), 4):
        upper, lower = traded(*values[i : i + 2]), traded(*values[i + 2 : i + 4])
        words += [upper[0], lower[0], upper[1], lower[1]]
    store_a(at, words)


def store_a(at: TensorAddress, words: Sequence[Register]) -> None:
    """16 rows of a left operand, from mma.sync's A fragments. Each step of a product takes 8 columns."""
    text = f"tcgen05.st.sync.aligned.16x128b.x{len(words) // 2}.b32 [$0], {operand_list(1, len(words))};"
    emit(f"{text} tcgen05.wait::st.sync.aligned;", at, *words)


def in_tensor_memory(at: TensorAddress, steps: int) -> list[Held]:
    """A left operand, as in `panels`."""
    return [(at, 8 * step) for step in range(steps)]


def start(
    at: TensorAddress,
    shape: tuple[int, int],
    a: Sequence[Shared | Held],
    b: list[Shared],
    dtypes: tuple[str, str],
    *,
    fresh: Condition,
    blocks: int = 1,
) -> None:
    """Start adding a b to the accumulator of this `shape` at `at`, or replacing it if `fresh`.

    It follows earlier products that write this accumulator, or that read their left operand from its columns.
    """
    kind = "f16" if dtypes[1] in ("fp16", "bf16") else "f8f6f4"
    description = 1 << 4 | _FORMATS[dtypes[0]] << 7 | _FORMATS[dtypes[1]] << 10  # with sums in fp32
    description |= b[0].transposed << 16 | shape[1] >> 3 << 17 | shape[0] >> 4 << 24
    inputs, lines = [at, fresh], []

    def operand(step: Shared | Held, name: str) -> str:
        lines.append(f"add.s32 {name}32, ${len(inputs)}, {step[1]};")
        inputs.append(step[0])
        if not isinstance(step, Shared):
            return f"[{name}32]"
        lines.append(f"mov.b64 {name}64, {{{name}32, {_DESCRIPTOR_HIGH}}};")
        return f"{name}64"

    for i, (left, right) in enumerate(zip(a, b, strict=True)):
        operands = f"[$0], {operand(left, 'a')}, {operand(right, 'b')}, {description}, adds"
        lines.append(f"setp.eq.b32 adds, {0 if i else '$1'}, 0;")
        lines.append(f"@leads tcgen05.mma.cta_group::{blocks}.kind::{kind} {operands};")
    declared = f"{{ .reg .b32 a32, b32; .reg .b64 a64, b64; .reg .pred adds; {_ELECT}"
    emit("tcgen05.fence::after_thread_sync;")  # for any plain wait, such as a ring's
    emit("\n".join([declared, *lines, "}"]), *inputs)
