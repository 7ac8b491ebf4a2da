//! A kernel's `printf` output is written by the time that its launch has been awaited.

use gpu_futures::{Buffer, Error, Kernel, KernelBuilder, LaunchConfig};

use crate::stand_in::{self, Libraries};
use crate::support::*;

const ONE: LaunchConfig = LaunchConfig::new([1; 3], [1; 3]);

const SOURCE: &str = r#"
    __device__ __noinline__ void line(int n) { printf("\n> kernel %d\n", n); }
    extern "C" __global__ void say(int n) { line(n); }
    extern "C" __global__ void direct(int n) { if (n < 0) printf("negative\n"); }
    extern "C" __global__ void asserts(int n) { assert(n >= 0); }
    extern "C" __global__ void silent(int n) {}"#;

/// Runs on a GPU too.
#[test]
fn output_comes_before_the_wait_ends() {
    if stand_in::case().is_none() {
        let Some((status, output)) = stand_in::rerun(Libraries::AnyDriver, 0) else { return };
        let lines: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("> ")).collect();
        let expected = (0..7).flat_map(|n| [format!("kernel {n}"), format!("host {n}")]);
        assert!(status.success() && lines == Vec::from_iter(expected), "{output}");
        return;
    }
    stand_in::block_on(async {
        let say = Kernel::builder("say").cuda(SOURCE).load(&gpu()).await.unwrap();
        // SAFETY: it touches no memory.
        let launch = |n: i32| unsafe { say.launch(ONE, (n,)) };
        let done = |n| println!("\n> host {n}");
        for (n, mode) in (0..).zip(MODES) {
            stream_in(mode).in_scope(|| launch(n)).unwrap().await.unwrap();
            done(n);
        }
        let [stream] = streams();
        let _guard = stream.enter();
        stream.capture(|| launch(4).map(drop)).unwrap().launch().unwrap().await.unwrap();
        done(4);
        launch(5).unwrap().synchronize().unwrap();
        done(5);
        let buffer = Buffer::<u8>::zeros(1).unwrap();
        launch(6).unwrap();
        buffer.to_vec().await.unwrap();
        done(6);
    });
}

/// How many host functions a launch of the kernel adds.
async fn flushes(builder: KernelBuilder, config: LaunchConfig) -> Result<usize, Error> {
    let kernel = builder.load(&gpu()).await?;
    let before = stand_in::calls("cuLaunchHostFunc");
    // SAFETY: it touches no memory.
    unsafe { kernel.launch(config, (0,)) }?.await?;
    Ok(stand_in::calls("cuLaunchHostFunc") - before)
}

#[test]
fn only_the_kernels_of_a_cubin_that_can_print_are_flushed() {
    stand_in::run_with(Libraries::RealNvrtc, async {
        stand_in::skip_cubins();
        for (name, expected) in [("say", 1), ("direct", 1), ("asserts", 0), ("silent", 0)] {
            match flushes(Kernel::builder(name).cuda(SOURCE), ONE).await {
                Err(error @ Error::LibraryMissing { .. }) => {
                    return stand_in::skipped(&error.to_string());
                }
                count => assert_eq!(count, Ok(expected), "{name}"),
            }
        }
    });
}

#[test]
fn a_kernel_that_is_found_by_its_cpp_name_is_flushed() {
    const SOURCE: &str = r#"namespace ns {
        template <bool LOUD> __global__ void say(int n) { if (LOUD) printf("%d", n); }
        __global__ void loud(int n) { printf("%d", n); }
        __global__ void quiet(int n) {} }"#;
    stand_in::run_with(Libraries::RealNvrtc, async {
        stand_in::skip_cubins();
        if skips_without_nvrtc().await {
            return;
        }
        for (name, expected) in [("loud", 1), ("quiet", 0), ("say<true>", 1), ("say<false>", 0)] {
            let builder = Kernel::builder(&format!("ns::{name}")).cuda(SOURCE);
            assert_eq!(flushes(builder, ONE).await, Ok(expected), "{name}");
        }
    });
}

#[test]
fn ptx_is_flushed_where_it_calls_a_function_or_the_launch_asks() {
    const PTX: &str = ".version 8.0\n.target sm_90\n.extern .func vprintf();
        .entry first(.param .u32 n) { ret; } // This has no call in it.
        .func line() { ret; call.uni vprintf, (); }
        .entry say(.param .u32 n) { {call.uni\nline, ();} }
        .entry last(.param .u32 n) { ret; }";
    stand_in::run(async {
        let unprinting = PTX.replace("vprintf", "__assertfail");
        for (name, ptx, config, expected) in [
            ("first", PTX, ONE, 0),
            ("say", PTX, ONE, 1),
            ("last", PTX, ONE, 0),
            ("say", &unprinting, ONE, 0),
            ("say", PTX, ONE.flush_printf(false), 0),
            ("last", PTX, ONE.flush_printf(true), 1),
        ] {
            assert_eq!(
                flushes(Kernel::builder(name).ptx(ptx), config).await,
                Ok(expected),
                "{name}"
            );
        }

        let say = Kernel::builder("say").ptx(PTX).load(&gpu()).await.unwrap();
        // SAFETY: it touches no memory.
        let launch = || unsafe { say.launch(ONE, (0,)) };
        let graph = streams::<1>()[0].capture(|| launch().and(launch()).map(drop)).unwrap();
        let before = stand_in::calls("cuLaunchHostFunc");
        graph.launch().unwrap().await.unwrap();
        assert_eq!(stand_in::calls("cuLaunchHostFunc") - before, 1, "once for a whole graph");

        stand_in::fail("cuLaunchHostFunc", 1, 999);
        assert_eq!(launch().unwrap().await, Ok(()), "the kernel was queued");
    });
}
