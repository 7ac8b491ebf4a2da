//! The kernel cache. It is the whole process's, so each test has a process and a folder of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use futures::future::try_join_all;
use gpu_futures::program::{Compiler, Program};
use gpu_futures::{Error, Kernel, KernelBuilder, Result, Target, kernel_cache};
use tempfile::TempDir;

use crate::support::{Rig, SM_90, isolated_with, poll_once, skips_without_nvrtc, this_program};

/// The cache's folder, in the process that should run the test.
pub async fn fresh() -> Option<PathBuf> {
    let folder = TempDir::new().unwrap();
    let runs = !skips_without_nvrtc().await
        && isolated_with(&[("GPU_FUTURES_CACHE", folder.path().to_str().unwrap())]);
    runs.then(|| kernel_cache::directory().unwrap())
}

fn kernel(value: i32) -> KernelBuilder {
    Kernel::builder("set")
        .cuda(format!(r#"extern "C" __global__ void set(int* x) {{ *x = {value}; }}"#))
}

/// How `f` was served: compiles, hits on disk, and hits in memory.
pub async fn cost<T>(f: impl Future<Output = Result<T>>) -> [u64; 3] {
    let before = kernel_cache::stats();
    f.await.unwrap();
    let after = kernel_cache::stats();
    [
        after.compiles - before.compiles,
        after.disk_hits - before.disk_hits,
        after.memory_hits - before.memory_hits,
    ]
}

pub const COMPILED: [u64; 3] = [1, 0, 0];
pub const FROM_DISK: [u64; 3] = [0, 1, 0];
pub const FROM_MEMORY: [u64; 3] = [0, 0, 1];

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

#[tokio::test]
async fn memory_answers_first_then_disk_and_clearing_empties_both() -> Result<()> {
    let Some(folder) = fresh().await else { return Ok(()) };
    assert_eq!(cost(kernel(1).compile(SM_90)).await, COMPILED);
    assert_eq!(cost(kernel(1).compile(SM_90)).await, FROM_MEMORY);
    let cubin = kernel(1).compile(SM_90).await?;
    kernel_cache::set_memory_limit(0);
    kernel_cache::set_memory_limit(1 << 20);
    assert_eq!(cost(kernel(1).compile(SM_90)).await, FROM_DISK);
    assert_eq!(kernel(1).compile(SM_90).await?, cubin);

    fs::write(folder.join("mine.kernel"), "not the cache's").unwrap();
    kernel_cache::clear().await?;
    assert_eq!(files(&folder), [folder.join("mine.kernel")]);
    assert_eq!(cost(kernel(1).compile(SM_90)).await, COMPILED);
    Ok(())
}

#[tokio::test]
async fn the_key_covers_source_headers_options_and_architecture() -> Result<()> {
    let Some(folder) = fresh().await else { return Ok(()) };
    let sm_80 = Target::Cuda { major: 8, minor: 0 };
    for (kernel, target) in [
        (kernel(1), SM_90),
        (kernel(2), SM_90),
        (kernel(1), sm_80),
        (kernel(1).header("a.h", ""), SM_90),
        (kernel(1).header("a.h", "// b"), SM_90),
        (kernel(1).option("-DUNUSED"), SM_90),
    ] {
        assert_eq!(cost(kernel.compile(target)).await, COMPILED);
    }

    let source = "#include \"v.h\"\nextern \"C\" __global__ void set(int* x) { *x = V; }";
    let outside = kernel(0).cuda(source).option(format!("-I{}", folder.display()));
    for value in [1, 2] {
        fs::write(folder.join("v.h"), format!("#define V {value}")).unwrap();
        assert_eq!(cost(outside.compile(SM_90)).await, COMPILED);
    }
    Ok(())
}

#[tokio::test]
async fn first_uses_share_one_compile_that_outlives_the_first_user() -> Result<()> {
    let Some(_) = fresh().await else { return Ok(()) };
    let (kernel, before) = (kernel(1), kernel_cache::stats().compiles);
    let mut first = Box::pin(kernel.compile(SM_90));
    let _ = poll_once(&mut first);
    drop(first);
    try_join_all((0..16).map(|_| kernel.compile(SM_90))).await?;
    assert_eq!(kernel_cache::stats().compiles - before, 1);
    Ok(())
}

#[tokio::test]
async fn a_failed_compile_is_not_kept() -> Result<()> {
    let Some(folder) = fresh().await else { return Ok(()) };
    let before = kernel_cache::stats().compiles;
    for _ in 0..2 {
        let failed = Kernel::builder("k").cuda("no_such_type x;").compile(SM_90).await;
        assert!(matches!(failed, Err(Error::Compile { log, .. }) if log.contains("no_such_type")));
    }
    assert_eq!((kernel_cache::stats().compiles - before, files(&folder).len()), (2, 0));
    assert!(matches!(kernel(1).compile(Target::Host).await, Err(Error::Unsupported { .. })));
    Ok(())
}

#[tokio::test]
async fn a_damaged_entry_is_a_miss_and_is_replaced() -> Result<()> {
    let Some(folder) = fresh().await else { return Ok(()) };
    kernel_cache::set_memory_limit(0);
    kernel(1).compile(SM_90).await?;
    let [file] = &files(&folder)[..] else { panic!("one entry") };
    let damages: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |entry| entry.truncate(entry.len() / 2),
        |entry| *entry.last_mut().unwrap() ^= 1,
        // The format's version.
        |entry| *entry.iter_mut().find(|byte| byte.is_ascii_digit()).unwrap() += 1,
    ];
    for damage in damages {
        let mut entry = fs::read(file).unwrap();
        damage(&mut entry);
        fs::write(file, entry).unwrap();
        assert_eq!(cost(kernel(1).compile(SM_90)).await, COMPILED);
        assert_eq!(cost(kernel(1).compile(SM_90)).await, FROM_DISK);
    }
    Ok(())
}

#[tokio::test]
async fn the_folder_can_be_moved_bounded_unwritable_or_off() -> Result<()> {
    let Some(folder) = fresh().await else { return Ok(()) };
    kernel_cache::set_memory_limit(0);
    let moved = folder.join("a/b");
    kernel_cache::set_directory(Some(moved.clone()));
    kernel(1).compile(SM_90).await?;
    let size = fs::metadata(&files(&moved)[0]).unwrap().len();
    kernel_cache::set_disk_limit(size * 5 / 2);
    for value in 2..5 {
        kernel(value).compile(SM_90).await?;
    }
    assert_eq!(files(&moved).len(), 2);

    // Unlike permissions, this stops every user.
    let beneath_a_file = files(&moved)[0].join("cache");
    for directory in [Some(beneath_a_file), None] {
        kernel_cache::set_directory(directory);
        assert_eq!(cost(kernel(4).compile(SM_90)).await, COMPILED);
        assert_eq!(cost(kernel(4).compile(SM_90)).await, COMPILED);
        kernel_cache::clear().await?;
    }
    assert_eq!(files(&moved).len(), 2);
    Ok(())
}

#[test]
fn the_environment_can_switch_the_disk_off() {
    for spelling in ["off", "off ", " OFF\r\n"] {
        if isolated_with(&[("GPU_FUTURES_CACHE", spelling)]) {
            assert_eq!(kernel_cache::directory(), None);
        }
    }
}

#[tokio::test]
async fn processes_share_a_folder() -> Result<()> {
    const WRITER: &str = "GPU_FUTURES_TEST_WRITER";
    let Some(folder) = fresh().await else { return Ok(()) };
    let compile = async {
        let (builder, compiler) = (Program::builder(), Compiler::new());
        builder.output("y", builder.input::<f32>("../x", 8).exp());
        compiler.compile(compiler.register(&builder.build()?), SM_90).await
    };
    if std::env::var_os(WRITER).is_some() {
        return compile.await;
    }
    let mut command = this_program();
    command.args(std::env::args().skip(1)).env(WRITER, "1").stdout(Stdio::null());
    for mut writer in [(); 4].map(|()| command.spawn().unwrap()) {
        assert!(writer.wait().unwrap().success());
    }
    assert_eq!((cost(compile).await, files(&folder).len()), (FROM_DISK, 1));
    Ok(())
}

#[tokio::test]
async fn a_live_kernel_is_not_loaded_again() -> Result<()> {
    let rig = Rig::new().await;
    if rig.skips_without_gpu() || fresh().await.is_none() {
        return Ok(());
    }
    let kernel = kernel(1);
    let live = try_join_all((0..4).map(|_| kernel.load(&rig.device))).await?;
    assert_eq!(kernel_cache::stats().loads, 1);
    drop(live);
    assert_eq!(cost(kernel.load(&rig.device)).await, FROM_MEMORY);
    assert_eq!(kernel_cache::stats().loads, 2);
    Ok(())
}
