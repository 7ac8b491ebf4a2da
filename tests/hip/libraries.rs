//! AMD's own runtime and compiler.

use std::path::Path;

use gpu_futures::backend::Source;
use gpu_futures::program::{Compiler, Program};
use gpu_futures::{Device, Error, Kernel, Result, Target, hip};

fn targets() -> [Target; 3] {
    ["gfx90a", "gfx942", "gfx1100"].map(|name| name.parse().unwrap())
}

fn has(image: &[u8], text: &str) -> bool {
    image.windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
#[ignore = "it needs ROCm"]
fn the_runtime_has_every_function_and_counts_its_devices() {
    let Err(Error::DeviceUnavailable { reason, .. }) = Device::open("hip:99") else { panic!() };
    let has_driver = Path::new("/dev/kfd").exists();
    assert!(has_driver || reason == "this machine has 0 HIP device(s)", "{reason}");
}

#[test]
#[ignore = "it needs ROCm"]
fn the_built_in_kernels_compile_for_each_architecture() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/backend/nvidia/builtins");
    for (file, kernel) in
        [("memory", "ranges"), ("random", "normal_f16"), ("arithmetic", "sum_bf16")]
    {
        let mut source = Source::default();
        source.text = std::fs::read_to_string(folder.join(file).with_extension("cu")).unwrap();
        source.include_dirs.push(folder.clone());
        source.options.push("--fmad=false".to_owned());
        for target in targets() {
            let image = hip::toolchain(target)?.compile(file, &source)?;
            assert!(has(&image, &format!("{kernel}.kd")) && has(&image, &target.to_string()));
        }
    }
    Ok(())
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn a_generated_kernel_compiles_for_each_architecture() -> Result<()> {
    let builder = Program::builder();
    let (x, y) = (builder.input::<f32>("x", 1000), builder.input("y", 1000));
    let z = (x * builder.parameter("a") + y).max(0.0).exp();
    builder.output("z", z);
    builder.output("total", z.sum());
    let compiler = Compiler::new();
    let key = compiler.register(&builder.build()?);
    for target in targets() {
        compiler.compile(key, target).await?;
    }
    assert!(matches!(
        compiler.compile(key, "gfx9ff".parse()?).await,
        Err(Error::LibraryMissing { .. })
    ));
    Ok(())
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn hip_source_is_preferred_to_cuda_source() -> Result<()> {
    let [target, ..] = targets();
    let source = |name| {
        format!("#include <hip/hip_runtime.h>\r\n__global__ void {name}(float* x) {{ *x = N; }}")
    };
    let cuda =
        Kernel::builder("k").cuda(source("for_cuda")).option("-DN=2").option("--use_fast_math");
    assert!(has(&cuda.compile(target).await?, "for_cuda"));
    let image = cuda.hip(source("for_hip")).compile(target).await?;
    assert!(has(&image, "for_hip") && !has(&image, "for_cuda"));
    let ptx = Kernel::builder("k").ptx(".entry k() {}").compile(target).await;
    assert!(matches!(ptx, Err(Error::NoBody { .. })), "{ptx:?}");
    Ok(())
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn bad_input_is_an_error_and_no_crash() -> Result<()> {
    let [target, ..] = targets();
    let kernel = || Kernel::builder("k").hip("__global__ void k() {}");
    let error = kernel().compile("gfx9ff".parse()?).await.unwrap_err().to_string();
    assert!(error.contains("does not know gfx9ff") && error.contains("gfx942"), "{error}");
    for builder in [
        kernel().option("--offload-arch=gfx9ff"),
        kernel().header("../escapes.h", ""),
        kernel().header("/root.h", ""),
    ] {
        assert!(matches!(builder.compile(target).await, Err(Error::Invalid { .. })));
    }
    let Err(Error::Compile { log, .. }) =
        kernel().hip("\n__global__ void k() { absent(); }").compile(target).await
    else {
        panic!("it compiled")
    };
    assert!(log.contains("kernel.hip:2") && log.contains("absent"), "{log}");
    Ok(())
}

#[tokio::test]
#[ignore = "it needs ROCm"]
async fn a_changed_header_is_seen_whichever_option_finds_it() -> Result<()> {
    let ([target, ..], folder) = (targets(), tempfile::tempdir().unwrap());
    for option in ["-I", "-isystem", "-iquote", "-idirafter", "--include-directory="] {
        for name in ["first_kernel", "second_kernel"] {
            std::fs::write(folder.path().join("name.h"), format!("#define NAME {name}")).unwrap();
            let kernel = Kernel::builder(name)
                .hip("#include \"name.h\"\n__global__ void NAME() {}")
                .option(format!("{option}{}", folder.path().display()));
            assert!(has(&kernel.compile(target).await?, name), "{option}");
        }
    }
    Ok(())
}

/// The crate flushes standard output after the kernels of a code object that names this argument.
#[tokio::test]
#[ignore = "it needs ROCm"]
async fn only_a_kernel_that_prints_has_the_argument_for_it() -> Result<()> {
    for target in targets() {
        for (body, prints) in [("*x = 1;", false), (r#"printf("%d", *x);"#, true)] {
            let kernel =
                Kernel::builder("k").hip(format!("__global__ void k(int* x) {{ {body} }}"));
            assert_eq!(has(&kernel.compile(target).await?, "hidden_hostcall_buffer"), prints);
        }
    }
    Ok(())
}
