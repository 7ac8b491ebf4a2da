//! Source as generators write it and editors save it, and what is said if it cannot be compiled.

use gpu_futures::{Buffer, Error, Kernel, LaunchConfig, Module, Result};

use crate::support::{Rig, SM_90, runs_cuda, skips_without_nvrtc, skips_without_real_nvrtc};

#[tokio::test]
async fn deeply_nested_source_compiles() -> Result<()> {
    if skips_without_real_nvrtc().await {
        return Ok(());
    }
    let polynomial = format!("*x = {}1{};", "(1 + *x * ".repeat(600), ")".repeat(600));
    let branches: String = (0..1500).map(|n| format!("if (N == {n}) *x = {n}; else ")).collect();
    for body in [polynomial, format!("const int N = 1499; {branches} *x = 0;")] {
        let source = format!("extern \"C\" __global__ void k(float* x) {{ {body} }}");
        assert!(Kernel::builder("k").cuda(source).compile(SM_90).await?.starts_with(b"\x7fELF"));
    }
    let endless = format!("int x = {}1{};", "(".repeat(100_000), ")".repeat(100_000));
    let refused = Kernel::builder("k").cuda(endless).compile(SM_90).await;
    assert!(matches!(refused, Err(Error::Invalid { reason, .. }) if reason.contains("nests")));
    Ok(())
}

#[tokio::test]
async fn any_line_end_gives_the_same_kernel() -> Result<()> {
    if skips_without_nvrtc().await {
        return Ok(());
    }
    let rig = Rig::new().await;
    let builder = |end: &str| {
        let source = "// One\n#include \"a.h\"\n__global__ void k(int* x) { *x = A; }\n";
        let header = "// Two\n#define A 7\n".replace('\n', end);
        Kernel::builder("k").cuda(source.replace('\n', end)).header("a.h", header)
    };
    for end in ["\r", "\r\n"] {
        assert_eq!(builder(end).compile(SM_90).await?, builder("\n").compile(SM_90).await?);
    }
    if runs_cuda(&rig.device) {
        let (kernel, mut x) = (builder("\r").load(&rig.device).await?, Buffer::<i32>::zeros(1)?);
        // SAFETY: one thread writes one element.
        unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), (&mut x,)) }?;
        assert_eq!(x.to_vec().await?, [7]);
    }
    Ok(())
}

#[tokio::test]
async fn a_header_may_be_given_twice_only_with_the_same_text() -> Result<()> {
    if skips_without_nvrtc().await {
        return Ok(());
    }
    let once = Module::builder().cuda("#include \"a.h\"").header("a.h", "__global__ void k() {}");
    once.clone().header("a.h", "__global__ void k() {}").compile(SM_90).await?;
    let error = once.header("a.h", "").compile(SM_90).await.unwrap_err();
    assert!(matches!(&error, Error::Invalid { what: "header", reason } if reason.contains("a.h")));
    Ok(())
}

#[tokio::test]
async fn code_that_needs_a_linker_is_not_called_host_code() {
    if skips_without_real_nvrtc().await {
        return;
    }
    for (source, needs_linking) in [
        ("__global__ void child() {}\n__global__ void k() { child<<<1, 1>>>(); }", true),
        ("extern __device__ int f(int);\n__global__ void k(int* x) { *x = f(1); }", true),
        ("extern \"C\" __device__ int f();\n__global__ void k(int* x) { *x = f(); }", true),
        ("#include <stdio.h>\n__global__ void k() { fprintf(stderr, \"a\"); }", false),
        ("__global__ void k(void** x) { cudaMallocHost(x, 1); }", false),
    ] {
        let compiled = Module::builder().cuda(source).compile(SM_90).await;
        let Err(Error::Compile { log, .. }) = compiled else { panic!("{source}") };
        assert_eq!(log.contains("device linking, which is not supported"), needs_linking, "{log}");
        assert_eq!(log.contains("host-only"), !needs_linking, "{log}");
    }
}
