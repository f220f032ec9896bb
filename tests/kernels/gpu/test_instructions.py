"""The benchmark that counts the instructions of AdamW's kernels, and the limits on its figures."""

import pytest

import paramreg as pr
from tools.benchmarks import gpu_instructions

# A loop of two stores of 16 bytes, with a branch around a call; then a second loop, and the exit.
LISTING = """
    /*0000*/ MOV R0, RZ ;
    /*0010*/ @!P0 BRA 0x40 ;
    /*0020*/ CALL.REL.NOINC 0xb0 ;
    /*0030*/ MOV R1, R2 ;
    /*0040*/ STG.E.128 [R4], R8 ;
    /*0050*/ @P2 STG.E.128 [R6], R8 ;
    /*0060*/ @P1 BRA 0x10 ;
    /*0070*/ @P3 EXIT ;
    /*0080*/ STG.E [R4], R8 ;
    /*0090*/ @P1 BRA 0x80 ;
    /*00a0*/ EXIT ;
    /*00b0*/ RET.REL.NODEC R2 0x0 ;
"""


def test_the_count_follows_the_main_loop_and_shares_out_the_rest():
    count = gpu_instructions.instructions_per_element(LISTING, stored_bytes=4, elements_per_task=64)
    assert count == 4 / 8 + 2 / 64


@pytest.mark.slow
@pytest.mark.parametrize(("name", "limit"), [("extra16, 16 bits", 80), ("extra8, 8 bits", 130)])
def test_adamw_needs_few_instructions_and_registers(name, limit):
    if not pytest.importorskip("triton").__version__.startswith("3.9."):
        pytest.skip("the counts depend on the versions of LLVM and ptxas that Triton ships")
    dtype, settings = gpu_instructions.FORMATS[name]
    found = gpu_instructions.measure(pr.AdamW(**settings), dtype)
    assert limit / 2 < found.instructions <= limit
    assert found.registers <= 96 and found.spilled_bytes == 0
