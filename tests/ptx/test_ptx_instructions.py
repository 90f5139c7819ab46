"""The simulator on short PTX programs: corner cases of instructions, divergence, and the rules for races."""

import struct

import numpy as np
import pytest

from ptx_simulator import DeadlockError, RaceError, UnsupportedInstructionError, parse_kernel, run_kernel

pytestmark = pytest.mark.quick

THREAD_COUNT = 64
THREAD_IDS = np.arange(THREAD_COUNT)
# `%r0` is the thread's index and `%r1` its result. `%r8` is its word in shared memory, and `%r9` that of the
# same lane in the other warp.
TEMPLATE = """
.visible .entry probe(.param .u64 probe_param_0)
.reqntid 64
{
    mov.u32 %r0, %tid.x;
    mad.lo.s32 %r8, %r0, 4, global_smem;
    xor.b32 %r9, %r8, 128;
    BODY
    ld.param.b64 %rd0, [probe_param_0];
    mad.wide.u32 %rd0, %r0, 4, %rd0;
    st.global.b32 [%rd0], %r1;
    ret;
}
"""


def run_body(body):
    results = np.zeros(THREAD_COUNT, np.uint32)
    address = results.ctypes.data
    kernel = parse_kernel(TEMPLATE.replace("BODY", body))
    run_kernel(kernel, (1, 1, 1), 256, [struct.pack("<Q", address)], [(address, address + results.nbytes)])
    return results


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r1, -7, 2;", -3),
        ("rem.s32 %r1, -7, 2;", -1),
        ("mul.hi.u32 %r1, 0xFFFFFFFF, 0xFFFFFFFF;", 0xFFFFFFFE),
        ("mul.hi.s64 %rd1, -3, 0x4000000000000000; cvt.u32.u64 %r1, %rd1;", -1),
        ("mul.wide.s32 %rd1, -65536, 65536; mov.b64 {%r2, %r1}, %rd1;", -1),
        ("min.relu.s32 %r1, -5, 3;", 0),
        ("max.s16x2 %r1, 0xFFFF0002, 0x00010001;", 0x00010002),
        ("max.u16x2 %r1, 0xFFFF0002, 0x00010001;", 0xFFFF0002),
        # 500 saturates, and -1.0625 is a tie; 0.0012 is subnormal, and NaN is kept.
        ("cvt.rn.satfinite.e4m3x2.f32 %rs1, 0f43FA0000, 0fBF880000; cvt.u32.u16 %r1, %rs1;", 0x7EB8),
        ("cvt.rn.satfinite.e4m3x2.f32 %rs1, 0f3A9D4952, 0f7FC00000; cvt.u32.u16 %r1, %rs1;", 0x017F),
        ("cvt.rn.f16x2.e4m3x2 %r1, 0x7E81;", 0x5F009800),
        ("shl.b32 %r1, 1, 32;", 0),
        ("shr.s32 %r1, -8, 300;", -1),
        ("shr.u32 %r1, -8, 28;", 15),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33;", 3),
        ("bfe.s32 %r1, 0xF0, 4, 4;", -1),
        ("bfe.u32 %r1, 0xF0, 5, 4;", 7),
        ("bfi.b32 %r1, 0x1F, 0xF00F, 4, 4;", 0xF0FF),
        ("prmt.b32 %r1, 0x33221100, 0x77665584, 0xC410U;", 0xFF841100),
        ("lop3.b32 %r1, 0xFF00, 0x1234, 0x5678, 0xCA;", 0x1278),
        ("mov.b32 %r2, 0x18000; cvt.s32.s16 %r1, %r2;", -32768),
        ("cvt.rzi.s32.f32 %r1, 0fC0200000;", -2),  # -2.5
        ("cvt.rzi.s32.f32 %r1, 0f7F800000;", 2**31 - 1),  # infinity
        ("cvt.rn.bf16x2.f32 %r1, 0f3F808000, 0f3F818000;", 0x3F803F82),  # ties to even
        ("fma.rn.f32 %r1, 0f3F800001, 0f3F7FFFFE, 0fBF800000;", 0xA8800000),  # -2^-46, lost if not fused
        ("fma.rm.f32 %r1, 0f3F800001, 0f3F7FFFFE, 0f00000000;", 0x3F7FFFFF),
        ("ex2.approx.ftz.f32 %r1, 0fC3000000;", 0),  # 2^-128 is subnormal
        ("max.f32 %r1, 0f7FFFFFFF, 0f3F800000;", 0x3F800000),
        ("min.NaN.xorsign.abs.f32 %r1, 0fC0200000, 0f3F800000;", 0xBF800000),  # -2.5 clamped to [-1, 1]
        ("setp.ne.f32 %p1, 0f7FFFFFFF, 0f00000000; selp.b32 %r1, 1, 0, %p1;", 0),
        ("setp.neu.f32 %p1, 0f7FFFFFFF, 0f00000000; selp.b32 %r1, 1, 0, %p1;", 1),
        ("shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;", THREAD_IDS ^ 5),
        ("shfl.sync.up.b32 %r1, %r0, 2, 0, -1;", THREAD_IDS - 2 * (THREAD_IDS % 32 >= 2)),
        ("setp.lt.u32 %p1, %r0, 35; vote.sync.ballot.b32 %r1, %p1, -1;", np.where(THREAD_IDS < 32, -1, 7)),
        ("st.shared.b32 [%r8], %r0; bar.sync 0; ld.shared.b32 %r1, [%r9];", THREAD_IDS ^ 32),
        ("st.shared.b32 [%r8], 0; bar.sync 0; atom.shared.add.u32 %r1, [global_smem], 1;", THREAD_IDS),
        ("ld.shared.b32 %r1, [%r8];", -1),  # NaN, since nothing was stored
    ],
)
def test_instruction_result(body, expected):
    np.testing.assert_array_equal(run_body(body), np.broadcast_to(expected, THREAD_COUNT) % 2**32)


def test_diverged_threads_reconverge_at_a_barrier():
    """The loop's latch follows the barrier, so the threads that leave the loop first must wait there."""
    body = """
        mov.b32 %r2, 0;
    $loop:
        add.s32 %r2, %r2, 3;
        setp.lt.u32 %p1, %r2, %r0;
        @%p1 bra $latch;
        st.shared.b32 [%r8], %r2;
        bar.sync 0;
        ld.shared.b32 %r1, [%r9];
        bra $done;
    $latch:
        bra $loop;
    $done:
    """
    np.testing.assert_array_equal(run_body(body), np.maximum(-(-(THREAD_IDS ^ 32) // 3) * 3, 3))


@pytest.mark.parametrize(
    ("body", "error_type", "message"),
    [
        ("st.shared.b32 [%r8], %r0; ld.shared.b32 %r1, [%r9];", RaceError, "read after another warp's write"),
        ("ld.shared.b32 %r1, [%r9]; st.shared.b32 [%r8], %r0;", RaceError, "after another warp's read"),
        ("st.shared.b32 [%r9], %r0; st.shared.b32 [%r8], %r0;", RaceError, "after another warp's write"),
        ("st.shared.b32 [global_smem], %r0;", RaceError, "by two warps"),
        ("red.shared.add.u32 [%r8], 1; ld.shared.b32 %r1, [%r9];", RaceError, "after an atomic"),
        (
            "ld.shared.b32 %r1, [global_smem]; setp.eq.b32 %p1, %r0, 32; @%p1 st.shared.b32 [%r9], 0;",
            RaceError,
            "after another warp's read",
        ),
        ("setp.lt.u32 %p1, %r0, 32; @%p1 bar.sync 0;", DeadlockError, "only 32 of 64 threads"),
        ("add.sat.s32 %r1, %r0, 1;", UnsupportedInstructionError, "add.sat.s32"),
        ("mov.u32 %r1, %clock;", UnsupportedInstructionError, "%clock"),
    ],
)
def test_error_is_raised(body, error_type, message):
    with pytest.raises(error_type, match=message):
        run_body(body)
