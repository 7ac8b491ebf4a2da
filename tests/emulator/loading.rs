//! Opening the device, and loading PTX that is odd, unsupported or broken.

use gpu_futures::{Buffer, Device, Error, Kernel, Module, Result, Target};

use crate::support::{assert_fault, emulator, enter, ptx, run, shape};

/// A little of each part of the syntax.
pub const SAMPLE: &str = r#".file 1 "sample.cu"
.global .align 4 .u32 table[4] = {1, 2, 3, 4};
.const .u64 pointers[] = {generic(table)+4, 0};
.extern .shared .align 16 .b8 dynamic[];
.extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);
.func (.param .b32 result) twice(.param .b32 x) {
    .reg .b32 %r<2>;
    ld.param.b32 %r0, [x]; shl.b32 %r1, %r0, 1; st.param.b32 [result], %r1; ret;
}
.visible .entry sample(.param .u64 .ptr .global .align 4 out) .maxntid 64, 1, 1 {
    .local .align 8 .b8 depot[16]; .shared .align 16 .u32 tile[64];
    .reg .pred %p<2>; .reg .b32 %r<8>; .reg .b64 %rd<4>; .reg .f32 %f<2>; .reg .b16 %h<2>;
    .loc 1 3 5
    ld.param.u64 %rd0, [out]; mov.u32 %r0, %tid.x; mov.u32 %r1, tile; mad.lo.s32 %r2, %r0, 4, %r1;
    st.shared.u32 [%r2], %r0; bar.sync 0; ld.shared.v2.u32 {%r3, %r4}, [tile+8];
    { .param .b32 a; .param .b32 b; st.param.b32 [a], %r4; call.uni (b), twice, (a); ld.param.b32 %r5, [b]; }
again:
    sub.s32 %r3, %r3, 1; setp.gt.s32 %p0, %r3, 0; @%p0 bra again; /* twice */
    shfl.sync.bfly.b32 %r6|%p1, %r5, 1, 0x1f, -1; st.local.u32 [depot+4], %r6;
    cvt.rn.f32.s32 %f0, %r6; fma.rz.ftz.f32 %f1, %f0, 0f3F800000, 1.5; cvt.rzi.u32.f32 %r7, %f1;
    mov.b32 {%h0, %h1}, %r7; ld.const.u64 %rd1, [pointers]; ld.u32 %r6, [%rd1]; add.s32 %r7, %r7, %r6;
    atom.global.add.u32 %r1, [%rd0], %r7; // 9 for each thread
    ret;
}
"#;

async fn load(text: &str) -> Result<Kernel> {
    Kernel::builder("sample").ptx(text).load(&emulator()).await
}

#[test]
fn the_emulator_opens_only_by_name() {
    assert_eq!(Device::open(" Emulator : 0").unwrap(), emulator());
    assert!(matches!(Device::open("emulator:8"), Err(Error::DeviceUnavailable { .. })));
    let is_named = std::env::var_os("GPU_FUTURES_DEVICE").is_some();
    assert!(is_named || !Device::best().unwrap().to_string().contains("emulator"));
}

#[tokio::test]
async fn it_is_a_small_gpu_that_never_runs_a_cpu_body() -> Result<()> {
    let (_guard, mut out) = (enter(&emulator()), Buffer::<u64>::zeros(1)?);
    assert_eq!(emulator().target()?, Target::Cuda { major: 9, minor: 0 });
    let with_body = || Kernel::builder("sample").cpu(|out: &mut [u64]| out[0] = 1);
    let kernel = with_body().ptx(ptx(SAMPLE)).load(&emulator()).await?;
    // SAFETY: the emulator checks all that a launch promises.
    unsafe { kernel.launch(shape(1, 64), (&mut out,)) }?;
    assert_eq!(out.to_vec().await?, [9 * 64]);
    // A multiprocessor holds two such blocks.
    assert_eq!(
        Kernel::builder("k")
            .ptx(ptx(".entry k() {}"))
            .load(&emulator())
            .await?
            .occupancy(shape(1, 1024))?
            .blocks,
        8
    );
    let error = with_body().load(&emulator()).await.unwrap_err();
    assert!(error.to_string().contains("`cuda`"), "{error}");
    Ok(())
}

#[tokio::test]
async fn line_ends_a_byte_order_mark_and_a_terminator_do_not_matter() -> Result<()> {
    let _guard = enter(&emulator());
    let text = ptx(SAMPLE);
    for text in
        [format!("\u{feff}{}\0", text.replace('\n', "\r\n")), text.replace(' ', " \t"), text]
    {
        let (module, mut out) =
            (Module::builder().ptx(text).load(&emulator()).await?, Buffer::<u32>::zeros(1)?);
        run!(module, "sample", shape(2, 64), &mut out)?;
        assert_eq!(out.to_vec().await?, [9 * 128u32]);
        assert_fault(run!(module, "sample", shape(1, 64), &out), &["sample.cu:3 (PTX line 25)"]);
    }
    Ok(())
}

#[tokio::test]
async fn what_the_emulator_lacks_is_refused_at_load_by_name_and_line() -> Result<()> {
    for (code, name) in [
        (
            "mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 {a}, {a}, {a}, {a}",
            "mma.sync.aligned.m8n8k4",
        ),
        ("mma.sp.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {a}, {a}, {a}, {a}, a, 0", "mma.sp"),
        (
            "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [a, {a}], [a]",
            "cp.async.bulk.tensor",
        ),
        ("tex.1d.v4.s32.s32 {a, a, a, a}, [a, {a}]", "tex.1d"),
        ("add.future.s32 a, a, a", "add.future.s32"),
        ("ADD.S32 a, a, a", "ADD.S32"),
        ("mov.u32 a, %pm0", "%pm0"),
        ("wgmma.fence.sync.aligned", "wgmma.fence"),
        ("mapa.shared::cluster.u32 a, a, 1", "mapa"),
        ("barrier.cluster.arrive", "barrier.cluster.arrive"),
        ("ld.shared::cluster.u32 a, [a]", "ld.shared::cluster"),
        (".reg .b128 wide; ld.global.b128 wide, [a]", "ld.global.b128"),
    ] {
        // It is never reached, and the other kernel does not have it.
        let text =
            ptx(&format!(".entry other() {{}}\n.entry sample() {{ .reg .b32 a; ret;\n{code}; }}"));
        let Err(Error::Unsupported { what }) = load(&text).await else { panic!("{code}") };
        assert!(what.contains(&format!("`{name}")) && what.contains("line 6 of the PTX"), "{what}");
        Kernel::builder("other").ptx(text).load(&emulator()).await?;
    }
    for name in ["malloc", "cudaLaunchDeviceV2"] {
        let text = ptx(&format!(".extern .func {name}();\n.entry sample() {{ call {name}; }}"));
        let Err(Error::Unsupported { what }) = load(&text).await else { panic!("{name}") };
        assert!(what.contains(&format!("function `{name}`, on line 4 of the PTX")), "{what}");
    }
    let cubin = Kernel::builder("sample").cubin(&b"\x7fELF"[..]).load(&emulator()).await;
    assert!(matches!(cubin, Err(Error::Unsupported { what }) if what.contains("cubins")));
    assert!(matches!(load(&ptx(".entry other() {}")).await, Err(Error::EntryNotFound { .. })));
    Ok(())
}

#[tokio::test]
async fn malformed_or_huge_ptx_is_an_error_with_its_line() {
    let entry = |body: &str| ptx(&format!(".entry sample() {{ .reg .b32 a;\n{body} }}"));
    let repeat = |count, f: fn(usize) -> String| String::from_iter((0..count).map(f));
    let shared =
        |count| ptx(&repeat(count, |it| format!(".shared .b8 x{it};"))) + ".entry sample() {}";
    load(&shared(16_381)).await.unwrap();
    let reads = repeat(1 << 16, |it| format!("mov.b32 a, r{it};"));
    for (text, line, cause) in [
        (shared(16_382), 4, "over 16381 shared variables"),
        (entry(&format!(".reg .b32 r<65536>; {reads}")), 4, "over 65536 registers"),
        (String::new(), 1, "expected `.version`"),
        (entry("add.s32 a, a, b;"), 5, "`b` is not declared"),
        (entry("add.s32 a, a;"), 5, "takes 3 operands"),
        (entry("bra nowhere;"), 5, "`nowhere` is not declared"),
        (entry("mov.b32 a, 1"), 5, "expected `;`"),
        (entry("mov.b32 a, 1 / 0;"), 5, "no value"),
        (entry("mov.b32 a, é;"), 5, "'é' cannot be in PTX"),
        (entry("/* a"), 5, "no end"),
        (entry(&"{".repeat(1 << 20)), 5, "nests more than"),
        (entry(&format!("mov.b32 a, {};", "(".repeat(1 << 20))), 5, "nests more than"),
        (entry(".local .b8 x[600000];"), 5, "local memory"),
        (entry(".shared .b8 x[50000]; mov.b32 a, x;"), 4, "shared memory"),
        (ptx(".global .b8 x[1099511627776];"), 4, "limit of 1 GiB"),
        (ptx(".global .b8 x[4294967296][4294967296];"), 4, "too large"),
        (ptx(&" ".repeat(32 << 20)), 4, "limit of 32 MiB"),
    ] {
        let Err(Error::Compile { log, .. }) = load(&text).await else { panic!("{cause}") };
        assert!(
            log.starts_with(&format!("line {line} of the PTX")) && log.contains(cause),
            "{log}"
        );
    }
}
