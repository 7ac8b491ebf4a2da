//! Single instructions, at the edges that the PTX manual defines.

use crate::support::evaluate;

const MIN: u64 = 0x8000_0000;
const NAN: u64 = 0x7fff_ffff;

/// The bits of a negative 32-bit integer.
const fn minus(n: u32) -> u64 {
    n.wrapping_neg() as u64
}

const fn single(x: f32) -> u64 {
    x.to_bits() as u64
}

async fn check(cases: &[(&str, &[u64], u64)]) {
    let mut wrong = Vec::new();
    for &(code, operands, expected) in cases {
        let row = std::array::from_fn(|index| operands.get(index).copied().unwrap_or(0));
        let found = evaluate(code, &[row]).await[0];
        if found != expected {
            wrong.push(format!("{code} of {operands:x?} is {found:#x}, not {expected:#x}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
async fn integers() {
    check(&[
        ("add.s32 d, a, b", &[MIN - 1, 1], MIN),
        ("add.sat.s32 d, a, b", &[MIN - 1, 1], MIN - 1),
        ("sub.sat.s32 d, a, b", &[MIN, 1], MIN),
        ("add.s16x2 d, a, b", &[0x0001_ffff, 0x0001_0001], 0x0002_0000),
        ("mul.hi.s32 d, a, b", &[minus(2), MIN], 1),
        ("mul.hi.u64 d64, a64, b64", &[u64::MAX, u64::MAX], u64::MAX - 1),
        ("mul.wide.s32 d64, a, b", &[minus(3), 5], -15i64 as u64),
        ("mul.wide.u16 d, a16, b16", &[0xffff, 0xffff], 0xfffe_0001),
        ("mad.lo.s64 d64, a64, b64, c64", &[u64::MAX, 3, 10], 7),
        ("mul24.lo.s32 d, a, b", &[0x01ff_ffff, 2], minus(2)),
        ("mad24.hi.u32 d, a, b, c", &[0x0180_0000, 0x400, 1], 0x2_0001),
        ("vabsdiff4.u32.u32.u32.add d, a, b, c", &[0x01ff_0500, 0x0300_0107, 1], 269),
        ("neg.s16 d16, a16", &[1], 0xffff),
        ("div.u32 d, a, b", &[7, 0], minus(1)),
        ("div.s32 d, a, b", &[minus(7), 2], minus(3)),
        ("div.s32 d, a, b", &[MIN, minus(1)], MIN),
        ("rem.s32 d, a, b", &[minus(7), 2], minus(1)),
        ("rem.u16 d16, a16, b16", &[0x1_0007, 4], 3),
        ("abs.s32 d, a", &[minus(9)], 9),
        ("min.u32 d, a, b", &[minus(1), 1], 1),
        ("min.s32 d, a, b", &[minus(1), 1], minus(1)),
        ("max.s16x2.relu d, a, b", &[0xffff_0002, 0xfffe_0001], 2),
        ("sad.s32 d, a, b, c", &[minus(2), 3, 10], 15),
        ("dp4a.s32.u32 d, a, b, c", &[0x01ff_0203, 0x02ff_0101, 300], 52),
        ("dp2a.hi.u32.u32 d, a, b, c", &[0x0002_0003, 0x0405_ffff, 1], 24),
        ("add.cc.u32 d, a, b; addc.u32 d, c, 0", &[minus(1), 1, 5], 6),
        ("sub.cc.u32 d, a, b; subc.u32 d, c, 0", &[0, 1, 5], 4),
        ("mad.lo.cc.u32 d, a, b, c; madc.hi.u32 d, a, b, 0", &[minus(1), 2, 2], 2),
        ("add.s32 d, a, (1 << 4) + 010 * -0b10", &[1], 1),
    ])
    .await;
}

#[tokio::test]
async fn bits() {
    check(&[
        ("shl.b32 d, a, b", &[1, 32], 0),
        ("shr.s32 d, a, b", &[MIN, 200], minus(1)),
        ("shr.u16 d16, a16, b", &[0xf_8000, 15], 1),
        ("shf.l.wrap.b32 d, a, b, c", &[MIN, 1, 33], 3),
        ("shf.r.clamp.b32 d, a, b, c", &[1, 2, 33], 2),
        ("popc.b64 d, a64", &[u64::MAX], 64),
        ("clz.b32 d, a", &[0], 32),
        ("brev.b32 d, a", &[6], 0x6000_0000),
        ("bfind.s32 d, a", &[minus(1)], minus(1)),
        ("bfind.shiftamt.u32 d, a", &[4], 29),
        ("bfe.s32 d, a, b, c", &[0xf0, 4, 4], minus(1)),
        ("bfe.s32 d, a, b, c", &[MIN, 40, 2], minus(1)),
        ("bfe.u32 d, a, b, c", &[MIN, 30, 8], 2),
        ("bfi.b32 d, a, b, 4, c", &[0xabc, 0xffff, 8], 0xfbcf),
        ("bmsk.clamp.b32 d, a, b", &[30, 5], 0xc000_0000),
        ("szext.wrap.s32 d, a, b", &[0x8, 36], minus(8)),
        ("fns.b32 d, a, b, c", &[0xaaaa_aaaa, 2, minus(1)], 1),
        ("lop3.b32 d, a, b, c, 0x1a", &[0xf0, 0xcc, 0xaa], 0x1a),
        ("prmt.b32 d, a, b, c", &[0x0302_8100, 0x0706_0504, 0x9147], 0xff81_0407),
        ("prmt.b32.b4e d, a, b, c", &[0x0302_0100, 0x0706_0504, 1], 0x0607_0001),
        ("cnot.b16 d16, a16", &[0x1_0000], 1),
        ("mov.b64 {b, a}, a64; mov.b64 d64, {a, b}", &[0x1_0000_0002], 0x2_0000_0001),
    ])
    .await;
}

#[tokio::test]
async fn predicates_and_branches() {
    check(&[
        ("setp.lt.u32 p, a, b; selp.b32 d, 1, 2, p", &[minus(1), 0], 2),
        ("setp.lt.s16 p, a16, b16; @p mov.b32 d, 1", &[0xffff, 0], 1),
        ("setp.ge.s64 p|q, a64, b64; @q mov.b32 d, 1; @!p add.s32 d, d, 2", &[u64::MAX, 0], 3),
        ("setp.ne.f32 p, a, a; selp.b32 d, 1, 2, p", &[NAN], 2),
        ("setp.neu.f32 p, a, a; selp.b32 d, 1, 2, p", &[NAN], 1),
        ("setp.eq.ftz.f32 p, a, b; selp.b32 d, 1, 2, p", &[1, MIN], 1),
        ("setp.eq.s32 q, a, a; setp.eq.and.s32 p, a, a, !q; selp.b32 d, 1, 2, p", &[], 2),
        ("set.gt.f32.s32 d, a, b", &[1, minus(1)], single(1.0)),
        ("set.lt.u32.f16x2 d, a, b", &[0x3c00_0000, 0x0000_3c00], 0xffff),
        ("slct.b32.f32 d, a, b, c", &[1, 2, MIN], 1),
        ("testp.subnormal.f32 p, a; selp.b32 d, 1, 2, p", &[1], 1),
        ("to: .branchtargets x, y; brx.idx a, to; x: add.s32 d, d, 1; y: add.s32 d, d, 2", &[1], 2),
    ])
    .await;
}

#[tokio::test]
async fn floats() {
    let [one, two, infinity] = [1.0, 2.0, f32::INFINITY].map(single);
    check(&[
        ("add.f32 d, a, b", &[infinity, infinity | MIN], NAN),
        ("add.ftz.f32 d, a, b", &[1, 1], 0),
        ("add.rm.f32 d, a, b", &[one, one | MIN], MIN),
        ("add.sat.f32 d, a, b", &[one, one], one),
        ("mul.sat.f32 d, a, b", &[infinity, 0], 0),
        ("mul.rz.f32 d, a, b", &[single(f32::MAX), two], single(f32::MAX)),
        ("fma.rn.f32 d, a, a, b", &[one + 1, (one + 2) | MIN], single(1.0 / (1u64 << 46) as f32)),
        ("min.f32 d, a, b", &[NAN, two], two),
        ("min.NaN.f32 d, a, b", &[NAN, two], NAN),
        ("min.f32 d, a, b", &[0, MIN], MIN),
        ("copysign.f32 d, a, b", &[MIN, two], two | MIN),
        ("neg.f16x2 d, a", &[0x8001_0002], 0x0001_8002),
        ("fma.rn.relu.f16 d16, a16, b16, c16", &[0x3c00, 0xc000, 0x3c00], 0),
        ("add.rn.bf16x2 d, a, b", &[0x3f80_4380, 0x3f80_3f80], 0x4000_4380),
        ("rcp.rn.f64 d64, a64", &[3f64.to_bits()], (1.0f64 / 3.0).to_bits()),
        ("sqrt.rp.f32 d, a", &[two], single(std::f32::consts::SQRT_2) + 1),
        ("ex2.approx.ftz.f32 d, a", &[single(-130.0)], 0),
        ("lg2.approx.f32 d, a", &[single(0.125)], single(-3.0)),
        ("div.approx.f32 d, a, b", &[single(1e38), single(1e38)], 0),
    ])
    .await;
}

#[tokio::test]
async fn conversions() {
    check(&[
        ("cvt.s64.s8 d64, a16", &[0x180], -128i64 as u64),
        ("cvt.sat.u8.s32 d, a", &[minus(5)], 0),
        ("cvt.sat.s16.u32 d16, a", &[MIN], 0x7fff),
        ("cvt.rni.s32.f32 d, a", &[single(2.5)], 2),
        ("cvt.rmi.s32.f32 d, a", &[single(-0.5)], minus(1)),
        ("cvt.rzi.u32.f32 d, a", &[single(-7.0)], 0),
        ("cvt.rzi.s32.f32 d, a", &[single(1e20)], MIN - 1),
        ("cvt.rzi.s32.f32 d, a", &[NAN], 0),
        ("cvt.rzi.s64.f32 d64, a", &[NAN], 1 << 63),
        ("cvt.rpi.f32.f32 d, a", &[single(-0.5)], MIN),
        ("cvt.rz.f32.u32 d, a", &[minus(1)], single(4_294_967_040.0)),
        ("cvt.rn.f16.f32 d16, a", &[single(65520.0)], 0x7c00),
        ("cvt.rz.f16.f32 d16, a", &[single(1e9)], 0x7bff),
        ("cvt.rn.f16.f32 d16, a", &[NAN], 0x7fff),
        ("cvt.rn.bf16x2.f32 d, a, b", &[single(1.0), single(2.0)], 0x3f80_4000),
        ("cvt.rna.tf32.f32 d, a", &[0x3f80_1000], 0x3f80_2000),
        ("cvt.rn.satfinite.e4m3x2.f32 d16, a, b", &[single(1e9), single(-1.0)], 0x7eb8),
        ("cvt.rn.f16x2.e5m2x2 d, a16", &[0x3c7b], 0x3c00_7b00),
    ])
    .await;
}

/// Each expected value is the `f32` that is nearest to the true one.
#[tokio::test]
async fn approximations() {
    use std::f32::consts::{FRAC_1_SQRT_2, LOG2_10, SQRT_2};
    let [one, two] = [1.0, 2.0].map(single);
    check(&[
        ("sin.approx.f32 d, a", &[one], single(0.841_470_96)),
        ("cos.approx.f32 d, a", &[one], single(0.540_302_3)),
        ("tanh.approx.f32 d, a", &[one], single(0.761_594_2)),
        ("lg2.approx.f32 d, a", &[single(10.0)], single(LOG2_10)),
        ("ex2.approx.f32 d, a", &[single(0.5)], single(SQRT_2)),
        ("sqrt.approx.f32 d, a", &[two], single(SQRT_2)),
        ("rsqrt.approx.f32 d, a", &[two], single(FRAC_1_SQRT_2)),
        ("rcp.approx.f32 d, a", &[single(3.0)], 0x3eaa_aaab),
        ("div.approx.f32 d, a, b", &[two, single(3.0)], 0x3f2a_aaab),
        ("rcp.approx.ftz.f64 d64, a64", &[3f64.to_bits()], 0x3fd5_5555 << 32),
    ])
    .await;
}

#[tokio::test]
async fn memory_and_warps() {
    check(&[
        ("ldu.global.u32 d, [at+8]", &[1, 2], 2),
        (
            ".shared .u32 x; st.shared.u32 [x], a; red.shared.xor.b32 [x], b; ld.u32 d, [x]",
            &[6, 3],
            5,
        ),
        (".shared .u32 x; cvta.shared.u64 a64, x; isspacep.shared p, a64; @p mov.b32 d, 1", &[], 1),
        ("isspacep.local p, at; isspacep.global q, at; @q mov.b32 d, 1; @p mov.b32 d, 2", &[], 1),
        (
            "prefetch.global.L2 [a64]; membar.gl; fence.sc.gpu; nanosleep.u32 9; mov.b32 d, a",
            &[3],
            3,
        ),
        ("elect.sync a|p, 1; @p add.s32 d, a, 7", &[3], 7),
    ])
    .await;
}

#[tokio::test]
async fn the_carry_flag_of_a_subtraction_means_no_borrow() {
    check(&[
        ("sub.cc.u32 d, a, b; addc.u32 d, 0, 0", &[1, 2], 0),
        ("sub.cc.u32 d, a, b; addc.u32 d, 0, 0", &[1, 0], 1),
        ("add.cc.u32 d, a, b; subc.u32 d, c, 5", &[5, 1, 5], minus(1)),
        ("add.cc.u32 d, a, b; subc.u32 d, c, 5", &[minus(1), 1, 5], 0),
        ("sub.cc.u64 d64, a64, b64; subc.cc.u64 d64, 0, 0; subc.u64 d64, c64, 0", &[0, 1, 9], 8),
    ])
    .await;
}

#[tokio::test]
async fn packing_conversions() {
    check(&[
        ("cvt.pack.sat.u8.s32.b32 d, a, b, c", &[300, minus(5), 0xabcd_1234], 0x1234_ff00),
        ("cvt.pack.sat.s8.s32.b32 d, a, b, 0", &[minus(300), minus(5)], 0x80fb),
        ("cvt.pack.sat.s16.s32 d, a, b", &[40_000, minus(2)], 0x7fff_fffe),
        ("cvt.pack.sat.u4.s32.b32 d, a, b, c", &[20, 3, 1], 0x1f3),
        ("cvt.pack.sat.s2.s32.b32 d, a, b, c", &[5, minus(5), 1], 0b1_01_10),
    ])
    .await;
}

#[tokio::test]
async fn scalar_video_instructions() {
    check(&[
        ("vshr.u32.u32.u32.clamp.add d, a, b, c", &[64, 3, 1], 9),
        ("vshr.s32.s32.u32.clamp d, a, b", &[MIN, 40], minus(1)),
        ("vshl.u32.u32.u32.wrap d, a, b", &[1, 33], 2),
        ("vshl.u32.u32.u32.sat.clamp d, a, b", &[1, 33], minus(1)),
        ("vadd.s32.u32.s32.sat d, a, b", &[minus(1), minus(1)], MIN - 1),
        ("vadd.u32.u32.s32 d, a.b1, b.h1", &[0xff00, 0xfffe_0000], 253),
        ("vsub.u32.u32.u32.sat d, a, b", &[1, 2], 0),
        ("vsub.s32.u32.u32.sat d.b2, a, b, c", &[0, 500, 0x1122_3344], 0x1180_3344),
        ("vabsdiff.u32.s32.u32.max d, a.b0, b.b0, c", &[0x80, 0xff, 7], 383),
        ("vmin.s32.s32.s32.min d, a, b, c", &[3, 4, minus(2)], minus(2)),
        ("vmax.u32.u32.s32 d.h1, a, b, c", &[3, minus(4), 0x1122_3344], 0x0003_3344),
        ("vset.s32.u32.lt d, a, b", &[minus(1), minus(1)], 1),
        ("vset.u32.u32.ge.add d, a.h0, b, c", &[0x1_0002, 2, 10], 11),
        ("vmad.u32.u32.u32.shr15 d, a, b, c", &[MIN, 8, 0x8000], 0x8_0001),
        ("vmad.s32.s32.s32.sat d, -a, b, c", &[MIN, 2, 0], MIN - 1),
        ("vmad.s32.u32.u32 d, a.b0, b, -c", &[0x102, 3, 10], minus(4)),
        ("vmad.u32.u32.u32.po.shr7 d, a, b, c", &[16, 15, 15], 2),
    ])
    .await;
}

#[tokio::test]
async fn vector_registers_and_operands_with_an_offset() {
    let wide = ".local .align 32 .b32 cell[8]; st.v8.b32 [cell], {a, 1, 2, 3, 4, 5, 6, b}";
    check(&[
        (".reg .v2 .u32 v; mov.u32 v.x, a; add.u32 v.g, v.r, b; mov.b64 d64, v", &[7, 2], 0x9_0000_0007),
        (".reg .v4 .b16 v<2>; mov.b64 v1, a64; mov.v4.b16 v0, v1; mov.b16 d16, v0.w", &[5 << 48], 5),
        (".reg .v2 .b32 v; mov.v2.b32 v, {a, b}; mov.v2.b32 v, {v.y, v.x}; sub.s32 d, v.x, v.y", &[1, 5], 4),
        (&format!("{wide}; .reg .v4 .b32 v; ld.v4.b32 v, [cell+16]; st.v4.b32 [cell], v; ld.b32 d, [cell+12]"), &[1, 9], 9),
        (&format!("{wide}; ld.v8.b32 {{c, _, _, _, _, _, _, d}}, [cell]; add.u32 d, d, c"), &[10, 20], 30),
        ("add.u32 d, a+1, b+-3", &[10, 20], 28),
        ("ld.param.u64 at, [rows]; mov.u64 at, at+8; ld.u32 d, [at]", &[1, 2], 2),
    ])
    .await;
}

#[tokio::test]
async fn hints_change_no_result() {
    let hinted = "ld.global.L2::cache_hint.u32 d, [at], part";
    check(&[
        (
            &format!(
                "createpolicy.fractional.L2::evict_last.L2::evict_first.b64 part, 0.5; {hinted}"
            ),
            &[3],
            3,
        ),
        (
            &format!("createpolicy.range.global.L2::evict_first.b64 part, [at], 8, 16; {hinted}"),
            &[3],
            3,
        ),
        (
            "fence.proxy.async.shared::cta; fence.proxy.async; fence.proxy.alias; mov.u32 d, a",
            &[3],
            3,
        ),
        ("fence.mbarrier_init.release.cluster; mov.u32 d, a", &[3], 3),
    ])
    .await;
}
