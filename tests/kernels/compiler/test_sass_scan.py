import pytest

from tests.kernels.compiler.sass_scan import register_hazards

PRODUCT = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24"  # reads R8 to R11
COMMITTED = f"{PRODUCT}, gsb0"
OTHER = "HGMMA.64x16x16.F32.BF16 R24, R12, gdesc[UR4], R24, gsb0"
WAIT_FOR_ALL, WAIT_FOR_OLDER = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
WRITE = "MOV R9, R2"


def hazards(*lines):
    """The instructions that the scan names, without their addresses."""
    listing = [line if line.endswith(":") else f"   /*{16 * at:04x}*/   {line} ;" for at, line in enumerate(lines)]
    return [found.partition(" ")[2] for found in register_hazards("\n".join(listing))]


@pytest.mark.parametrize(
    "lines",
    [
        (COMMITTED, WRITE, WAIT_FOR_ALL),
        (COMMITTED, WAIT_FOR_OLDER, WRITE),
        (PRODUCT, OTHER, WAIT_FOR_OLDER, WRITE),  # the two are one group
        (PRODUCT, WAIT_FOR_ALL, WRITE),  # a wait covers only what is committed
        (COMMITTED, f"@P0 {WAIT_FOR_ALL}", WRITE),
        (COMMITTED, "DEPBAR.LE SB0, 0x0", WRITE),  # a wait for copies
        (".L_x_1:", WRITE, COMMITTED, WAIT_FOR_OLDER, "@!P5 BRA `(.L_x_1)", WAIT_FOR_ALL),
        (COMMITTED, "@P0 BRA `(.L_x_1)", WAIT_FOR_ALL, ".L_x_1:", WRITE),
        (COMMITTED, "@P0 EXIT", WRITE),
    ],
)
def test_a_write_before_the_wait_is_found(lines):
    assert hazards(*lines) == [WRITE]


@pytest.mark.parametrize(
    "lines",
    [
        (WRITE, COMMITTED, WAIT_FOR_ALL, WRITE),
        (COMMITTED, OTHER, WAIT_FOR_OLDER, WRITE),
        (".L_x_1:", WRITE, COMMITTED, WAIT_FOR_ALL, "@!P5 BRA `(.L_x_1)"),
        (".L_x_1:", COMMITTED, "@!P5 BRA `(.L_x_1)", WAIT_FOR_ALL, WRITE),
        (COMMITTED, "BRA `(.L_x_1)", WRITE, ".L_x_1:", WAIT_FOR_ALL),
        (COMMITTED, "EXIT", WRITE),
        ("HGMMA.64x16x16.F32.BF16 R24, gdesc[UR4], R24, gsb0", WRITE),  # both operands are in shared memory
    ],
)
def test_a_write_that_no_running_product_meets_is_not(lines):
    assert hazards(*lines) == []


@pytest.mark.parametrize(
    ("instruction", "overwrites"),
    [
        ("MOV R7, R8", False),
        ("MOV R11, R2", True),
        ("MOV R12, R2", False),
        ("IMAD.WIDE R7, R2, 0x2, R4", True),
        ("LDS.64 R6, [R2]", False),
        ("LDS.128 R5, [R2]", True),
        ("LDSM.16.M88.4 R5, [R2]", True),
        ("LDSM.16.M88.2 R5, [R2]", False),
        ("CS2R R7, SRZ", True),
        ("HMMA.16816.F32.BF16 R5, R16, R20, R5", True),
        ("HGMMA.64x16x16.F32.BF16 R1, gdesc[UR4], R1", True),
        ("SHFL.BFLY PT, R8, R2, 0x1, 0x1f", True),
        ("LOP3.LUT P0, R8, R2, 0x1, RZ, 0xc0, !PT", True),
        ("ISETP.GE.AND P5, PT, R8, R9, PT", False),
        ("STS.64 [R8], R10", False),
        ("R2UR UR8, R8", False),
        ("WARPSYNC R8", False),
    ],
)
def test_each_kind_of_result_is_read(instruction, overwrites):
    assert hazards(COMMITTED, instruction, WAIT_FOR_ALL) == ([instruction] if overwrites else [])


@pytest.mark.parametrize(("lines", "complaint"), [((), "no instructions"), ((COMMITTED, "BRX R2 -0x10"), "follow")])
def test_a_listing_that_cannot_be_followed_does_not_pass(lines, complaint):
    with pytest.raises(ValueError, match=complaint):
        hazards(*lines)
