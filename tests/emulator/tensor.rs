//! Tensor cores give the products of plain Rust, and their mistakes are reported.

use gpu_futures::{Buffer, Module, Result, bf16, f16};

use crate::support::{
    Kernels, assert_fault, emulator, enter, ptx, random, run, shape, times_transposed,
};

static WMMA: Kernels = Kernels::new(include_str!("tensor.cu"));

/// Whole numbers from -3 to 3, which every type holds exactly, as it does their sums.
fn small(len: usize, seed: usize) -> Vec<f32> {
    random(len + seed).iter().take(len).map(|it| (it * 1.99).trunc()).collect()
}

/// Returns A, the transpose of B, C, and A B + C.
fn problem([m, n, k]: [usize; 3]) -> [Vec<f32>; 4] {
    let [a, b, c] = [small(m * k, 1), small(n * k, 2), small(m * n, 3)];
    let d = times_transposed(&a, &b, k).iter().zip(&c).map(|(product, c)| product + c).collect();
    [a, b, c, d]
}

/// Runs `code` on one warp. Each lane starts with its words of `registers` in `r0` and up, and ends by giving
/// the first `results` of those registers. `tile` is 512 bytes of shared memory, and `lane` is the lane.
async fn on_warp(code: &str, registers: &[[u64; 32]], results: usize) -> Result<Vec<[u64; 32]>> {
    let loads = (0..registers.len()).map(|it| format!("ld.u64 r{it}, [at+{}];", 256 * it));
    let stores = (0..results).map(|it| format!("st.u64 [at+{}], r{it};", 256 * it));
    let (loads, stores) = (String::from_iter(loads), String::from_iter(stores));
    let text = ptx(&format!(
        ".entry warp(.param .u64 words) {{
            .reg .b64 r<32>, at; .reg .b32 lane, row; .reg .pred p; .shared .align 16 .b8 tile[512];
            mov.u32 lane, %laneid; ld.param.u64 at, [words]; mad.wide.u32 at, lane, 8, at;
            mov.u32 row, tile; mad.lo.u32 row, lane, 16, row; {loads}
            {code};
            {stores}
        }}"
    ));
    let module = Module::builder().ptx(text).load(&emulator()).await?;
    let mut words = Buffer::<u64>::zeros(32 * 32)?;
    words.view_mut(..32 * registers.len())?.copy_from_slice(registers.as_flattened()).await?;
    run!(module, "warp", shape(1, 32), &mut words)?;
    Ok(words.to_vec().await?.as_chunks().0[..results].to_vec())
}

/// Returns the width of a type, and the bits of a small whole number in it.
fn encode(ty: &str, value: f32) -> (usize, u64) {
    let half = u64::from(f16::from_f32(value).to_bits());
    match ty {
        "f64" => (64, f64::from(value).to_bits()),
        "f32" | "tf32" => (32, value.to_bits().into()),
        "f16" => (16, half),
        "bf16" => (16, bf16::from_f32(value).to_bits().into()),
        "e5m2" => (8, half >> 8),
        "e4m3" => (8, [0, 0x38, 0x40, 0x44][value.abs() as usize] | half >> 15 << 7),
        integer => {
            let bits = integer[1..].parse().unwrap();
            (bits, value as i64 as u64 & (u64::MAX >> (64 - bits)))
        }
    }
}

/// Deals out a matrix as the PTX manual's figures do. Each entry of `corners` is the row and column of a
/// register's first element in lane 0.
fn deal(
    ty: &str,
    matrix: &[f32],
    columns: usize,
    step: usize,
    corners: &[(usize, usize)],
) -> Vec<[u64; 32]> {
    let bits = encode(ty, 0.0).0;
    let register = |&(row, column): &(usize, usize)| {
        std::array::from_fn(|lane| {
            let elements = &matrix[(row + lane / 4) * columns + column + lane % 4 * step..];
            (0..32usize.div_ceil(bits)).map(|it| encode(ty, elements[it]).1 << (it * bits)).sum()
        })
    };
    corners.iter().map(register).collect()
}

#[tokio::test]
async fn mma_has_every_usual_shape_and_type() -> Result<()> {
    let _guard = enter(&emulator());
    for (m, k, [left, right], sum) in [
        (16, 8, ["f16"; 2], "f16"),
        (16, 16, ["f16"; 2], "f32"),
        (16, 8, ["bf16"; 2], "f32"),
        (16, 16, ["bf16"; 2], "f32"),
        (16, 4, ["tf32"; 2], "f32"),
        (16, 8, ["tf32"; 2], "f32"),
        (8, 16, ["s8"; 2], "s32"),
        (16, 16, ["s8"; 2], "s32"),
        (16, 32, ["s8"; 2], "s32"),
        (16, 64, ["s4"; 2], "s32"),
        (16, 32, ["e4m3", "e5m2"], "f32"),
        (16, 32, ["e5m2", "e4m3"], "f16"),
        (8, 4, ["f64"; 2], "f64"),
        (16, 16, ["f64"; 2], "f64"),
    ] {
        let [a, b, c, d] = problem([m, 8, k]);
        let step = 32usize.div_ceil(encode(left, 0.0).0);
        let across = |rows: usize| {
            let down = move |column| (0..rows).step_by(8).map(move |row| (row, column));
            Vec::from_iter((0..k).step_by(4 * step).flat_map(down))
        };
        let corners: &[_] =
            if sum == "f16" { &[(0, 0), (8, 0)] } else { &[(0, 0), (0, 1), (8, 0), (8, 1)] };
        let corners = &corners[..corners.len() * m / 16];
        let parts = [
            deal(sum, &c, 8, 2, corners),
            deal(left, &a, k, step, &across(m)),
            deal(right, &b, k, step, &across(8)),
        ];
        let mut names = (0..).map(|it| format!("r{it}"));
        let [c, a, b] =
            parts.each_ref().map(|it| Vec::from_iter(names.by_ref().take(it.len())).join(", "));
        let code = format!(
            "mma.sync.aligned.m{m}n8k{k}.row.col.{sum}.{left}.{right}.{sum} {{{c}}}, {{{a}}}, {{{b}}}, {{{c}}}"
        );
        let found = on_warp(&code, &parts.concat(), corners.len()).await?;
        // A sum of zero may have either sign.
        let is_zero = |bits: u64| sum != "s32" && bits & !0x8000_0000_8000_8000 == 0;
        let expected = deal(sum, &d, 8, 2, corners);
        let mut pairs = found.as_flattened().iter().zip(expected.as_flattened());
        assert!(pairs.all(|(a, b)| a == b || is_zero(a ^ b) && is_zero(*a)), "{code}");
    }
    Ok(())
}

#[tokio::test]
async fn sums_are_rounded_once_and_integers_wrap_or_saturate() -> Result<()> {
    let _guard = enter(&emulator());
    let integers = "{r0, r1}, {r1}, {r2}, {r0, r0}";
    for (form, operands, words, expected) in [
        // Each of eight products is half of the spacing of the numbers near C.
        (
            "m16n8k8.row.col.f16.f16.f16.f16",
            "{r0, r1}, {r1, r1}, {r2}, {r0, r0}",
            [0x6800, 0x3c00_3c00, 0x3c00_3c00],
            0x4800_6804,
        ),
        // A `tf32` has no room for the last bits of these factors.
        (
            "m16n8k4.row.col.f32.tf32.tf32.f32",
            "{r0, _, _, _}, {r1, r1}, {r2}, {r0, r0, r0, r0}",
            [0, 0x3f80_1fff, 0x3f80_1fff],
            0x4080_0000,
        ),
        ("m8n8k16.row.col.s32.u8.s8.s32", integers, [0, 0xff, 0xff], -1020i32 as u32),
        ("m8n8k16.row.col.s32.u8.u8.s32", integers, [0x7fff_ffff, 1, 1], 0x8000_0003),
        ("m8n8k16.row.col.satfinite.s32.u8.u8.s32", integers, [0x7fff_ffff, 1, 1], 0x7fff_ffff),
    ] {
        let found =
            on_warp(&format!("mma.sync.aligned.{form} {operands}"), &words.map(|it| [it; 32]), 1)
                .await?;
        assert_eq!(found, [[u64::from(expected); 32]], "{form}");
    }
    Ok(())
}

#[tokio::test]
async fn tiles_move_between_rows_of_shared_memory_and_registers() -> Result<()> {
    let _guard = enter(&emulator());
    let pair = |first: usize, step: usize| (first + ((first + step) << 16)) as u64;
    // The elements of four tiles are numbered by rows.
    let each = |f: &dyn Fn(usize, usize) -> u64| {
        [0, 1, 2, 3].map(|it| std::array::from_fn(|lane| f(it, lane)))
    };
    let rows = each(&|word, lane| pair(8 * lane + 2 * word, 1));
    let tiles = each(&|tile, lane| pair(64 * tile + 2 * lane, 1));
    let transposed = each(&|tile, lane| pair(64 * tile + 16 * (lane % 4) + lane / 4, 8));

    let (all, sync) = ("{r0, r1, r2, r3}", "bar.warp.sync -1");
    for (form, expected) in
        [("m8n8.x4.shared.b16", tiles), ("m8n8.x4.trans.shared.b16", transposed)]
    {
        let load = format!(
            "st.shared.v4.b32 [row], {all}; {sync}; ldmatrix.sync.aligned.{form} {all}, [row]"
        );
        assert_eq!(on_warp(&load, &rows, 4).await?, expected, "{form}");
        let store = format!(
            "stmatrix.sync.aligned.{form} [row], {all}; {sync}; ld.shared.v4.b32 {all}, [row]"
        );
        assert_eq!(on_warp(&store, &expected, 4).await?, rows, "{form}");
    }
    // The lanes that have no row may give any address.
    let one = format!(
        "st.shared.v4.b32 [row], {all}; {sync}; setp.ge.u32 p, lane, 8; @p mov.u32 row, 1;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{r0}}, [row]"
    );
    assert_eq!(on_warp(&one, &rows, 1).await?, tiles[..1]);
    let moved = on_warp("movmatrix.sync.aligned.m8n8.trans.b16 r0, r0", &tiles, 1).await?;
    assert_eq!(moved, transposed[..1]);
    Ok(())
}

#[tokio::test]
async fn a_tensor_core_needs_the_whole_warp_and_valid_rows() -> Result<()> {
    let _guard = enter(&emulator());
    let (last, transpose) =
        ("setp.eq.u32 p, lane, 31", "movmatrix.sync.aligned.m8n8.trans.b16 r0, r0");
    let load = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {r0, r1, r2, r3}";
    for (code, message) in [
        (format!("{last}; @p exit; {transpose}"), "lane 31 does not execute it"),
        (format!("{last}; @!p {transpose}"), "lane 31 does not execute it"),
        (format!("{last}; @p bra skip; {transpose}; skip: bar.sync 0"), "lane 31 waits at"),
        (format!("{last}; @p bra skip; {transpose}; skip: mov.b32 r0, 0"), "lane 31 has exited"),
        (format!("{load}, [row+8]"), "misaligned"),
        (format!("{load}, [row+16]"), "offset 512 of shared variable `tile`"),
        (format!("{load}, [row]"), "which no thread has written"),
    ] {
        assert_fault(on_warp(&code, &[[0; 32]], 1).await.map(drop), &[message]);
    }
    // One lane polls for so long that the others come to the instruction first.
    let late = format!(
        "{last}; @!p bra join; wait: nanosleep.u32 1; add.u64 r1, r1, 1; setp.lt.u64 p, r1, 20; @p bra wait;
        join: {transpose}"
    );
    assert_eq!(on_warp(&late, &[[0x7_0007; 32], [0; 32]], 1).await?, [[0x7_0007; 32]]);
    Ok(())
}

#[tokio::test]
async fn wmma_has_every_shape_type_and_layout() -> Result<()> {
    let Some(module) = WMMA.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    for (ty, sizes @ [m, n, k]) in [
        ("f16", [16, 16, 16]),
        ("f16", [32, 8, 16]),
        ("f16", [8, 32, 16]),
        ("bf16", [8, 32, 16]),
        ("s8", [32, 8, 16]),
        ("tf32", [16, 16, 8]),
        ("f64", [8, 8, 4]),
    ] {
        let [a, b, c, expected] = problem(sizes);
        let (a, b, c) =
            tokio::try_join!(Buffer::from_vec(a), Buffer::from_vec(b), Buffer::from_vec(c))?;
        let (name, mut d) = (format!("{ty}_{m}x{n}x{k}"), Buffer::<f32>::zeros(m * n)?);
        run!(module, &name, shape(1, 32), &a, &b, &c, &mut d)?;
        assert_eq!(d.to_vec().await?, expected, "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn wmma_reports_an_overrun_and_only_the_unwritten_rows_that_are_used() -> Result<()> {
    let Some(module) = WMMA.load().await else { return Ok(()) };
    let _guard = enter(&emulator());
    let mut out = Buffer::<f32>::zeros(256)?;
    run!(module, "ragged", shape(1, 32), &mut out, 3)?;
    assert_eq!(out.view(..4)?.to_vec().await?, [64.0, 64.0, 64.0, 0.0]);
    assert_fault(
        run!(module, "ragged", shape(1, 32), &mut out, 4),
        &["which no thread has written"],
    );
    let mut out = Buffer::<f32>::zeros(256)?;
    assert_fault(
        run!(module, "overrun", shape(1, 32), &mut out, 24),
        &["of argument 1, which has 1024 bytes"],
    );
    Ok(())
}
