//! The toolkit's headers and the C library's, with NVIDIA's NVRTC.

use gpu_futures::{Buffer, Device, Error, Kernel, LaunchConfig, Module, Result};

use crate::support::{
    Rig, SM_90, does_not_apply, is_amd, runs_cuda, skips_without_headers, skips_without_real_nvrtc,
};

/// Each body leaves 3 in `*x`, which starts as 1. On a GPU or the emulator that is checked too.
async fn check(cases: &[(&str, &str)]) -> Result<()> {
    let rig = Rig::new().await;
    for (header, body) in cases {
        let source = format!("#include <{header}>\n__global__ void k(float* x) {{ {body} }}");
        let builder = Kernel::builder("k").cuda(source);
        let cubin =
            builder.compile(SM_90).await.unwrap_or_else(|error| panic!("{header}: {error}"));
        assert!(cubin.windows(6).any(|name| name == b"_Z1kPf"), "{header}");
        if runs_cuda(&rig.device) {
            let (kernel, mut x) = (builder.load(&rig.device).await?, Buffer::full(1, 1.0f32)?);
            // SAFETY: one thread touches one element.
            unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), (&mut x,)) }?;
            assert_eq!(x.to_vec().await?, [3.0], "{header}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_c_library_s_headers_are_supplied() -> Result<()> {
    if skips_without_real_nvrtc().await {
        return Ok(());
    }
    check(&[
        (
            "stdint.h",
            "static_assert(sizeof(int64_t) == 8 && UINT32_MAX == ~0u); *x += uint8_t(258);",
        ),
        ("cstdint", "static_assert(std::uintptr_t(-1) == UINT64_MAX); *x += std::int16_t(65538);"),
        ("math.h", "*x = isinf(INFINITY) && isnan(NAN) ? floorf(*x * M_PI) : 0;"),
        (
            "cmath",
            "static_assert(sizeof(std::sqrt(1.f)) == 4); *x += std::pow(2, *x) * std::exp(0);",
        ),
        ("float.h", "static_assert(1 + FLT_EPSILON > 1 && FLT_MAX > 3e38); *x += FLT_RADIX;"),
        (
            "limits.h",
            "static_assert(INT_MIN == ~INT_MAX && ULLONG_MAX == ~0ull); *x += CHAR_BIT / 4;",
        ),
        ("assert.h", "assert(*x == 1); *x = 3;"),
        ("stdio.h", "if (*x < 0) printf(\"%f\", *x); *x = 3;"),
    ])
    .await
}

#[tokio::test]
async fn the_toolkit_s_headers_are_found() -> Result<()> {
    if is_amd(&Device::best()?) {
        does_not_apply("the headers are NVIDIA's");
        return Ok(());
    }
    if skips_without_headers().await {
        return Ok(());
    }
    check(&[
        ("cuda_fp16.h", "*x = __half2float(__hadd(__float2half(*x), __float2half(2)));"),
        ("cuda_bf16.h", "*x = __bfloat162float(__float2bfloat16(*x + 2));"),
        (
            "cooperative_groups.h",
            "auto b = cooperative_groups::this_thread_block(); b.sync(); *x += 2 * b.size();",
        ),
        ("limits", "*x += std::numeric_limits<float>::radix;"),
        // As with nvcc, this needs no <type_traits>.
        ("stddef.h", "*x += std::is_same<int, int>::value + 1;"),
    ])
    .await
}

#[tokio::test]
async fn files_for_nvcc_and_files_for_nvrtc_both_compile() -> Result<()> {
    if skips_without_real_nvrtc().await {
        return Ok(());
    }
    let compile = async |source: &str| Module::builder().cuda(source).compile(SM_90).await;
    let with_launcher = r#"
        template <class T> __global__ void clear(T* x, uint32_t n) { x[n] = -INFINITY; }
        extern "C" void launch(float* x, cudaStream_t stream) {
            clear<<<1, 1, 0, stream>>>(x, 0);
            if (cudaGetLastError() != cudaSuccess) { fprintf(stderr, "failed"); exit(1); }
        }"#;
    assert!(compile(with_launcher).await?.windows(11).any(|name| name == b"_Z5clearIfE"));
    compile("typedef long int64_t; const float INFINITY = 1e38; __global__ void k(int64_t) {}")
        .await?;

    for (source, is_host_only) in [
        ("#include <vector>\nstd::vector<int> all;", true),
        ("void check(int ok) { if (!ok) throw 1; }", true),
        ("__global__ void k(uint32_t* x) { *x = misspelt; }", false),
    ] {
        let Err(Error::Compile { log, .. }) = compile(source).await else { panic!("{source}") };
        assert_eq!(log.contains("host-only"), is_host_only, "{log}");
        assert!(!log.contains("\"uint32_t\" is undefined"), "{log}");
    }
    Ok(())
}

#[tokio::test]
async fn a_missing_header_says_where_it_was_looked_for() {
    if skips_without_real_nvrtc().await {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let (present, absent) = (folder.path(), folder.path().join("typo"));
    let kernel = Kernel::builder("k").cuda("#include <mine.h>").include_dir(present);
    let error = kernel.include_dir(&absent).compile(SM_90).await.unwrap_err();
    let Error::Compile { log, .. } = &error else { panic!("{error}") };
    let folders = format!("  {}\n  {} (no such folder)\n", present.display(), absent.display());
    for words in ["\"mine.h\"", &folders, "`include_dir`", "pip install 'nvidia-cuda-runtime"] {
        assert!(log.contains(words), "{words}: {log}");
    }
}
