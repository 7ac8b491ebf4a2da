//! Runs a test on the stand-in driver, in a process of its own. Include it with `#[path]`.

#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

#[path = "../common/mod.rs"]
mod common;
mod controls;

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub use common::*;
pub use controls::*;
use gpu_emulate::{Installation, Nvrtc};

pub const CASE: &str = "GPU_FUTURES_TEST_CASE";
/// The stand-in says this when it is given CUDA C and has no compiler.
const NO_NVRTC: &str = "gpu-emulate: compiling CUDA C needs NVIDIA's NVRTC";
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// What the child process finds when it loads NVIDIA's libraries.
#[derive(Clone, Copy, Debug)]
pub enum Libraries {
    /// The stand-in, as the driver, NVRTC and cuBLAS.
    All,
    /// The same, less these functions.
    Lacking(&'static [&'static str]),
    /// The stand-in as the driver, and neither NVRTC nor cuBLAS.
    DriverOnly,
    /// The stand-in as the driver, and NVIDIA's NVRTC: the one that `scripts/build_ptx.py` has
    /// installed, or one on the library path.
    RealNvrtc,
    /// The stand-in as the driver, and as these releases of NVRTC and cuBLAS. 12040 is 12.4.
    Toolkits(&'static [usize]),
    /// A toolkit's stub `libcuda.so`, ahead of the stand-in if there is one.
    Stub { has_driver: bool },
    /// The machine's own if `GPU_FUTURES_DEVICE` names a GPU, and otherwise the stand-in.
    AnyDriver,
    /// Nothing, even on a machine with a GPU.
    None,
}

/// Runs `test` on the stand-in, on a tokio runtime with two workers.
pub fn run(test: impl Future<Output = ()>) {
    run_with(Libraries::All, test);
}

pub fn run_with(libraries: Libraries, test: impl Future<Output = ()>) {
    match case() {
        Some(_) => block_on(test),
        None => _ = passes(libraries, 0),
    }
}

/// Runs `test` in a fresh process for each case.
pub fn run_each<C: Clone>(cases: &[C], test: impl AsyncFnOnce(C)) {
    match case() {
        Some(index) => block_on(test(cases[index].clone())),
        None => _ = (0..cases.len()).all(|index| passes(Libraries::All, index)),
    }
}

/// Like [`run_each`], with libraries of each case's own.
pub fn run_each_with<C: Clone>(cases: &[(Libraries, C)], test: impl AsyncFnOnce(C)) {
    match case() {
        Some(index) => block_on(test(cases[index].1.clone())),
        None => _ = cases.iter().enumerate().all(|(index, case)| passes(case.0, index)),
    }
}

/// In a child process, the number that it was started with.
pub fn case() -> Option<usize> {
    env::var(CASE).ok().map(|index| index.parse().unwrap())
}

pub fn block_on(test: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(2).thread_name("tokio-worker").enable_all();
    runtime.build().unwrap().block_on(test);
}

/// False if the test was skipped.
fn passes(libraries: Libraries, case: usize) -> bool {
    let Some((status, output)) = rerun(libraries, case) else { return false };
    assert!(
        status.success() && output.contains("running 1 test"),
        "case {case}: {status}\n{output}"
    );
    let notice = format!("skipped {}: ", test_name());
    if let Some((_, why)) = output.lines().find_map(|line| line.split_once(&notice)) {
        // The child has failed already if its skip is not allowed.
        does_not_apply(why);
    }
    true
}

/// A command that runs the calling test again.
pub fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test_name(), "--exact", "--nocapture", "--include-ignored"]);
    command
}

/// Runs the calling test again, and returns how it ended and all it wrote, unless it was skipped.
pub fn rerun(libraries: Libraries, case: usize) -> Option<(ExitStatus, String)> {
    rerun_command(this_test(), libraries, case)
}

/// Like [`rerun`], for a [`this_test`] that the caller has added to.
pub fn rerun_command(
    mut command: Command,
    libraries: Libraries,
    case: usize,
) -> Option<(ExitStatus, String)> {
    let mut log = tempfile::tempfile().unwrap();
    // A hit on disk would hide the compiles that tests count.
    command.env(CASE, case.to_string()).env("GPU_FUTURES_CACHE", "off");
    command.env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
    let _scratch = if matches!(libraries, Libraries::AnyDriver) && named_gpu().is_some() {
        None
    } else {
        let scratch = tempfile::tempdir_in(installation().root()).unwrap();
        let path = env::join_paths(library_path(libraries, scratch.path())).unwrap();
        command.env("LD_LIBRARY_PATH", path).envs(strict_settings());
        command.envs(Nvrtc::find_in(real_folders()).map(|it| ("GPU_EMULATE_NVRTC", it.builtins)));
        command.env_remove("GPU_FUTURES_DEVICE").env_remove("CUDA_VISIBLE_DEVICES");
        if !matches!(libraries, Libraries::RealNvrtc) {
            // Otherwise a test that expects no NVRTC or cuBLAS would find the machine's own.
            command.env("GPU_FUTURES_SEARCH", "off");
        }
        Some(scratch)
    };
    command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());

    let (mut child, start) = (command.spawn().unwrap(), Instant::now());
    // Longer than a wait in the child, which can say what it was waiting for.
    while child.try_wait().unwrap().is_none() && start.elapsed() < 2 * PATIENCE {
        thread::sleep(Duration::from_millis(2));
    }
    child.kill().unwrap();
    let (status, mut output) = (child.wait().unwrap(), String::new());
    log.rewind().and_then(|()| log.read_to_string(&mut output)).unwrap();
    if output.contains(NO_NVRTC) {
        skipped("it needs NVRTC");
        return None;
    }
    Some((status, output))
}

/// The ordinal of the GPU that `GPU_FUTURES_DEVICE` names, as the crate prints it.
pub fn named_gpu() -> Option<usize> {
    env::var("GPU_FUTURES_DEVICE").ok()?.strip_prefix("cuda:")?.parse().ok()
}

/// The stand-in, as `gpu-emulate` unpacks it. It has no headers, so that tests can supply their own.
pub fn installation() -> &'static Installation {
    static INSTALLATION: LazyLock<Installation> = LazyLock::new(|| {
        Installation::new(Path::new(concat!(env!("CARGO_TARGET_TMPDIR"), "/stand-in")), None)
            .unwrap()
    });
    &INSTALLATION
}

/// The environment in which the stand-in is a driver for CUDA 13.0 that aborts at any misuse.
pub fn strict_settings() -> [(&'static str, &'static OsStr); 4] {
    [
        ("GPU_EMULATE", "1".as_ref()),
        ("GPU_EMULATE_ABORT", "1".as_ref()),
        ("GPU_EMULATE_MACHINE", "driver=13000".as_ref()),
        ("GPU_EMULATE_PTX_CACHE", installation().root().as_ref()),
    ]
}

/// Returns the folders in which a process finds `libraries`, some of which are made in `scratch`.
pub fn library_path(libraries: Libraries, scratch: &Path) -> Vec<PathBuf> {
    let stand_in = installation().driver();
    let driver_only = scratch.join("driver");
    fs::create_dir(&driver_only).unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        symlink(&stand_in, driver_only.join(name)).unwrap();
    }
    // The loader gives up on a name at the first broken file, so these hide the machine's own.
    let hide = |library: &str| {
        for version in ["", ".1", ".12", ".13"] {
            fs::write(scratch.join(format!("lib{library}.so{version}")), "").unwrap();
        }
    };
    let compile = |source: &str, file: &str, flags: &[&str]| {
        let mut command = Command::new("cc");
        command.args(["-shared", "-fPIC", &format!("{ROOT}/tests/stand_in/{source}")]);
        assert!(command.args(flags).arg("-o").arg(scratch.join(file)).status().unwrap().success());
    };
    match libraries {
        Libraries::Toolkits(releases) => {
            ["nvrtc", "cublas"].into_iter().for_each(hide);
            for release in releases {
                let [nvrtc, cublas] =
                    ["nvrtc", "cublas"].map(|name| format!("lib{name}.so.{}", release / 1000));
                let stand_in = stand_in.display().to_string();
                compile("toolkit.c", &nvrtc, &[&format!("-DRELEASE={release}"), &stand_in]);
                fs::copy(scratch.join(nvrtc), scratch.join(cublas)).unwrap();
            }
        }
        Libraries::Stub { has_driver } => {
            if !has_driver {
                hide("cuda");
            }
            compile("stub.c", "libcuda.so", &["-Wl,-soname,libcuda.so.1"]);
        }
        Libraries::All | Libraries::AnyDriver => return vec![installation().libraries()],
        Libraries::Lacking(functions) => {
            let mut library = fs::read(stand_in).unwrap();
            functions.iter().for_each(|function| misspell(&mut library, function));
            fs::write(scratch.join("libcuda.so"), library).unwrap();
            for name in ["libcuda.so.1", "libnvrtc.so", "libcublas.so"] {
                symlink("libcuda.so", scratch.join(name)).unwrap();
            }
            return vec![scratch.to_owned()];
        }
        Libraries::DriverOnly => ["nvrtc", "cublas"].into_iter().for_each(hide),
        Libraries::RealNvrtc => return [vec![driver_only], real_folders()].concat(),
        Libraries::None => ["cuda", "nvrtc", "cublas"].into_iter().for_each(hide),
    }
    vec![scratch.to_owned(), driver_only]
}

/// Takes a function out of a library by changing its name, which is quicker than another build.
fn misspell(library: &mut [u8], function: &str) {
    let symbol = format!("\0{function}\0");
    let at = library.windows(symbol.len()).position(|window| window == symbol.as_bytes());
    library[at.unwrap_or_else(|| panic!("the stand-in has no {function}")) + 1] = b'_';
}

pub fn real_folders() -> Vec<PathBuf> {
    let in_target = fs::read_dir(format!("{ROOT}/target")).into_iter().flatten().flatten();
    let installed = in_target.map(|entry| entry.path().join("nvidia/cuda_nvrtc/lib"));
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let is_real =
        |folder: &PathBuf| folder.is_dir() && !folder.join("libgpu_emulate_driver.so").exists();
    installed.chain(env::split_paths(&inherited)).filter(is_real).collect()
}
