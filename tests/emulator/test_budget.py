"""benchmarks/budget.py, on a loop whose budget is known."""

import runpy

import support

SCRIPT = runpy.run_path(str(support.ROOT / "benchmarks/budget.py"))
LOOP = [
    "UMOV UR9, 0x8100490",  # M = 128, N = 64
    ".L_x_0:",
    "UMOV UR5, UR9",
    "UTCHMMA gdesc[UR26], gdesc[UR20], tmem[UR8], tmem[UR4], idesc[UR5], UPT",
    "BRA.U UP0, `(.L_x_1)",
    "UTCHMMA tmem[UR26], gdesc[UR20], tmem[UR8], tmem[UR4], idesc[UR5], UPT",
    ".L_x_1:",
    "@P0 BRA `(.L_x_2)",
    *["FMUL R0, R0, R1"] * 50,  # a rare branch
    ".L_x_2:",
    *["MUFU.EX2 R0, R0", "FFMA2 R2, R2, R4, R6", "LDS.128 R8, [R1]"] * 3,
    "@P1 BRA `(.L_x_0)",
]


def test_a_step_counts_every_mma_and_no_rare_branch():
    code, targets = SCRIPT["parse"]("\n".join(x if x.endswith(":") else f"/*0000*/ {x} ;" for x in LOOP))
    (path,) = SCRIPT["loops"](code, targets)
    assert SCRIPT["budget"]([(SCRIPT["count"](code, path), 1, 2)], 256, "sm_100a") == {
        "tensor": 2 * (32 + 32),
        "MMA with its operands": 2 * (48 + 32),
        "exponential": 2 * 6,
        "scalar": 2 * 15,
        "shared memory": 2 * (48 + 16 + 12) + 2,
    }


def test_each_sm_of_a_pair_has_half_of_the_rows_and_of_the_right_operand():
    lines = [
        "UMOV UR5, 0x8400490",  # M = 128, N = 256
        "UTCHMMA.2CTA tmem[UR26], gdesc[UR20], tmem[UR8], tmem[UR4], idesc[UR5], UPT",
        "UTCHMMA.2CTA gdesc[UR26], gdesc[UR20], tmem[UR8], tmem[UR4], idesc[UR5], UPT",
    ]
    code, _ = SCRIPT["parse"]("\n".join(f"/*0000*/ {x} ;" for x in lines))
    held, shared = (SCRIPT["count"](code, [at]) for at in (1, 2))
    assert (held["tensor"], held["mma"], held["shared"]) == (64, 64, 128 * 32)
    assert (shared["tensor"], shared["mma"], shared["shared"]) == (64, 64, (128 + 64) * 32)
