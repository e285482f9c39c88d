"""The settings of the SM90 and SM100 kernels. The mma.sync kernel's come with the operators' configs."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Stages:
    """The ring in shared memory, as `storage` describes it."""

    count: int
    panels: int  # of each stage: half of a block's values
    passing_panels: int  # of Q, that go through a stage
    halves: int = 2  # of each block of keys, that this thread block holds


@dataclass(frozen=True, kw_only=True)
class WgmmaTiling:
    stages: Stages
    register_steps: int  # of Q, that the scorer keeps in registers
    scorer_registers: int
    accumulator_registers: int
    producer_registers: int
    staggers: bool  # the second accumulator waits until the next block's scores are issued


STAGES_16_BITS = Stages(count=5, panels=4, passing_panels=4)
STAGES_FP8 = Stages(count=9, panels=2, passing_panels=2)
# In a pair on SM100, all of Q goes to tensor memory.
PAIR_STAGES_16_BITS = Stages(count=5, panels=4, passing_panels=9, halves=1)
PAIR_STAGES_FP8 = Stages(count=8, panels=2, passing_panels=5, halves=1)

WGMMA_DENSE = WgmmaTiling(
    stages=STAGES_16_BITS,
    register_steps=24,
    scorer_registers=168,
    accumulator_registers=160,
    producer_registers=24,
    staggers=True,
)
# The accumulators are what binds, so neither waits.
WGMMA_DENSE_FP8 = WgmmaTiling(
    stages=STAGES_FP8,
    register_steps=18,
    scorer_registers=136,
    accumulator_registers=176,
    producer_registers=24,
    staggers=False,
)
# The producer takes the scorer's registers.
WGMMA_SPARSE_DECODE = WgmmaTiling(
    stages=Stages(count=4, panels=4, passing_panels=0),
    register_steps=0,
    scorer_registers=72,
    accumulator_registers=160,
    producer_registers=120,
    staggers=False,
)
WGMMA_SPARSE_PREFILL = replace(WGMMA_DENSE, register_steps=20, scorer_registers=152, producer_registers=40)

# On SM100 with 64 rows, the issuer's warpgroup gives registers to the producer's.
TCGEN05_ISSUER_REGISTERS = 88
TCGEN05_PRODUCER_REGISTERS = 248
