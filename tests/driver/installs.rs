//! Finding NVRTC, cuBLAS and the headers where people install them.
//!
//! Each layout is made of links, to NVIDIA's NVRTC or to the stand-in, and of small headers that say
//! which folder they are in.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::{Buffer, Error, Kernel};

use crate::stand_in::{self, Libraries};
use crate::support::*;

/// The variable that names the root, the folder of NVRTC, that of cuBLAS, that of the runtime's
/// headers, and that of libcu++.
type Layout = [&'static str; 5];

#[rustfmt::skip]
const LAYOUTS: [Layout; 7] = [
    ["LD_LIBRARY_PATH", "lib", "lib", "include", "include"],
    ["CUDA_HOME", "lib64", "lib64", "include", "include/cccl"],
    ["CUDA_PATH", "lib64", "lib64", "include", "include"],
    ["CONDA_PREFIX", "lib", "lib", TARGET_INCLUDE, TARGET_INCLUDE],
    ["PYTHONPATH", "nvidia/cu13/lib", "nvidia/cu13/lib", "nvidia/cu13/include", "nvidia/cu13/include/cccl"],
    ["PYTHONPATH", "nvidia/cuda_nvrtc/lib", "nvidia/cublas/lib", "nvidia/cuda_runtime/include", "nvidia/cuda_cccl/include"],
    ["VIRTUAL_ENV", "nvidia/cu13/lib", "nvidia/cu13/lib", "nvidia/cu13/include", "nvidia/cu13/include/cccl"],
];

const TARGET_INCLUDE: &str = if cfg!(target_arch = "aarch64") {
    "targets/sbsa-linux/include"
} else {
    "targets/x86_64-linux/include"
};

/// The folder of each of NVIDIA's NVRTCs on this process's library path, and its `CUDART_VERSION`.
fn real_nvrtcs() -> Vec<(PathBuf, u32)> {
    let folders = stand_in::real_folders().into_iter().rev();
    let files = folders.flat_map(|folder| fs::read_dir(folder).unwrap().flatten());
    let releases = files.filter_map(|file| {
        let name = file.file_name().into_string().ok()?;
        let (major, minor) = name.strip_prefix("libnvrtc-builtins.so.")?.split_once('.')?;
        let release = major.parse::<u32>().ok()? * 1000 + minor.parse::<u32>().ok()? * 10;
        Some((file.path().parent()?.to_owned(), release)).filter(|_| release < 14_000)
    });
    releases.collect()
}

/// The newest of those.
fn real_nvrtc() -> Option<(PathBuf, u32)> {
    let found = real_nvrtcs().into_iter().max_by_key(|(_, release)| *release);
    found.or_else(|| {
        stand_in::skipped("it needs NVIDIA's NVRTC on the library path");
        None
    })
}

fn made(folder: PathBuf) -> PathBuf {
    fs::create_dir_all(&folder).unwrap();
    folder
}

fn install_nvrtc(real: &Path, folder: PathBuf) {
    let folder = made(folder);
    for file in fs::read_dir(real).unwrap().flatten() {
        if file.file_name().to_string_lossy().starts_with("libnvrtc") {
            symlink(file.path(), folder.join(file.file_name())).unwrap();
        }
    }
}

fn install_headers(folder: PathBuf, release: u32, mark: &str) {
    let (folder, version) = (made(folder), format!("#define CUDART_VERSION  {release}\n"));
    fs::write(folder.join("cuda_runtime_api.h"), version).unwrap();
    let (major, minor) = (release / 1000, release % 1000 / 10);
    let header = format!(
        "#define MARK {mark}\n\
         static_assert(__CUDACC_VER_MAJOR__ == {major} && __CUDACC_VER_MINOR__ == {minor}, \"mixed\");"
    );
    fs::write(folder.join("cuda_fp16.h"), header).unwrap();
}

/// Runs the calling test again with these variables, and with no NVRTC on the library path.
fn rerun(variables: &[(&str, &Path)]) {
    let scratch = tempfile::tempdir().unwrap();
    let mut path = stand_in::library_path(Libraries::DriverOnly, scratch.path());
    let mut command = stand_in::this_test();
    command.env_clear().env(stand_in::CASE, "0").env("GPU_FUTURES_CACHE", "off");
    command.envs(stand_in::strict_settings());
    for &(name, value) in variables {
        match name {
            "LD_LIBRARY_PATH" => path.insert(0, value.join("lib")),
            _ => _ = command.env(name, value),
        }
    }
    let output = command.env("LD_LIBRARY_PATH", env::join_paths(path).unwrap()).output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && out.contains("running 1 test"), "{variables:?}\n{log}");
}

/// Loads only if the headers that are found have this mark.
async fn load_marked(mark: &str, includes: &str) -> Result<Kernel, Error> {
    let source = format!("#include <cuda_fp16.h>\n{includes}\n__global__ void MARK() {{}}");
    Kernel::builder(mark).cuda(source).load(&gpu()).await
}

#[test]
fn libraries_and_headers_are_found_in_each_layout() {
    if stand_in::case().is_some() {
        return stand_in::block_on(async {
            load_marked("installed", "#include <only_in_cccl.h>").await.unwrap();
            let (x, mut y) = (Buffer::full(1, 3.0f32).unwrap(), Buffer::zeros(1).unwrap());
            ops::matmul(&mut y, &x, &x, MatMulShape { rows: 1, inner: 1, columns: 1 }).unwrap();
            assert_eq!(y.to_vec().await.unwrap(), [9.0]);
        });
    }
    let Some((real, release)) = real_nvrtc() else { return };
    for [variable, nvrtc, cublas, runtime, cccl] in LAYOUTS {
        let root = tempfile::tempdir().unwrap();
        let site = if variable == "VIRTUAL_ENV" { "lib/python3.12/site-packages" } else { "" };
        let at = |folder| root.path().join(site).join(folder);
        install_nvrtc(&real, at(nvrtc));
        symlink(stand_in::installation().driver(), made(at(cublas)).join("libcublas.so.13"))
            .unwrap();
        install_headers(at(runtime), release, "installed");
        // Otherwise the whole toolkit beside the links' target would be preferred.
        install_the_rest(&at(runtime));
        fs::write(made(at(cccl)).join("only_in_cccl.h"), "").unwrap();
        rerun(&[(variable, root.path())]);
    }
}

#[test]
fn headers_of_another_release_are_passed_over() {
    if stand_in::case().is_some() {
        return stand_in::block_on(async { drop(load_marked("fitting", "").await.unwrap()) });
    }
    let Some((real, release)) = real_nvrtc() else { return };
    let (home, path) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    // A copy, since the headers beside a link's target would be found first.
    copy_nvrtc(&real, home.path());
    install_headers(home.path().join("include"), release + 10, "newer");
    install_headers(path.path().join("include"), release, "fitting");
    rerun(&[("CUDA_HOME", home.path()), ("CUDA_PATH", path.path())]);
}

/// Adds the parts of a toolkit that PyTorch's wheels lack.
fn install_the_rest(include: &Path) {
    fs::write(made(include.join("crt")).join("mma.h"), "").unwrap();
    fs::write(made(include.join("cccl/cuda/std")).join("type_traits"), "namespace cuda::std {}")
        .unwrap();
}

#[test]
fn a_whole_toolkit_is_preferred_to_pytorch_s_wheels() {
    const INCLUDES: &str = "#include <crt/mma.h>\n#include <type_traits>";
    if stand_in::case().is_some() {
        return stand_in::block_on(async {
            let loaded = load_marked("whole", INCLUDES).await;
            if env::var_os("CUDA_HOME").is_some() {
                return drop(loaded.unwrap());
            }
            let error = loaded.unwrap_err().to_string();
            assert!(error.contains("include lacks crt and cccl"), "{error}");
            load_marked("partial", "").await.unwrap();
        });
    }
    let Some((real, release)) = real_nvrtc() else { return };
    let (wheels, home) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    copy_nvrtc(&real, wheels.path());
    install_headers(wheels.path().join("include"), release, "partial");
    install_headers(home.path().join("include"), release, "whole");
    install_the_rest(&home.path().join("include"));
    let on_path = ("LD_LIBRARY_PATH", wheels.path());
    rerun(&[on_path, ("CUDA_HOME", home.path())]);
    rerun(&[on_path, ("GPU_FUTURES_SEARCH", Path::new("off"))]);

    // A toolkit of another release has its own NVRTC, which must then be the one that compiles.
    let Some((other, other_release)) = real_nvrtcs().into_iter().find(|it| it.1 != release) else {
        return stand_in::skipped("its last case needs two releases of NVRTC");
    };
    copy_nvrtc(&other, home.path());
    install_headers(home.path().join("include"), other_release, "whole");
    rerun(&[on_path, ("CUDA_HOME", home.path())]);
}

#[test]
fn only_the_active_python_is_searched() {
    if stand_in::case().is_some() {
        return stand_in::block_on(async {
            match (load_marked("active", "").await, env::var_os("IS_FOUND")) {
                (Ok(_), Some(_)) | (Err(Error::LibraryMissing { .. }), None) => {}
                other => panic!("{other:?}"),
            }
        });
    }
    let Some((real, release)) = real_nvrtc() else { return };
    if ["/usr/local/cuda", "/opt/cuda"].iter().any(|folder| Path::new(folder).exists()) {
        return stand_in::does_not_apply("it needs a machine without a toolkit");
    }
    let home = tempfile::tempdir().unwrap();
    let (pyenv, found) = (home.path().join(".pyenv"), ("IS_FOUND", Path::new("yes")));
    let [with, without, shims] =
        ["versions/with/bin", "versions/without/bin", "shims"].map(|bin| {
            fs::write(made(pyenv.join(bin)).join("python3"), "").unwrap();
            pyenv.join(bin)
        });
    let wheel = with.with_file_name("lib/python3.12/site-packages/nvidia/cu13");
    copy_nvrtc(&real, &wheel);
    install_headers(wheel.join("include"), release, "active");

    let path = |folders: [&Path; 2]| PathBuf::from(env::join_paths(folders).unwrap());
    let home = ("HOME", home.path());
    rerun(&[home, ("PATH", &path([&with, &without])), found]);
    rerun(&[home, ("PATH", &path([&without, &with]))]);
    rerun(&[home, ("PATH", &with), ("VIRTUAL_ENV", without.parent().unwrap())]);
    rerun(&[home, ("PATH", &shims), ("PYENV_VERSION", Path::new("with")), found]);
    rerun(&[home, ("PATH", &shims), ("PYENV_VERSION", Path::new("without"))]);
}

#[test]
fn without_the_search_the_errors_say_what_was_passed_over_and_what_to_install() {
    if stand_in::case().is_some() {
        return stand_in::block_on(async {
            let error = load_marked("older", "").await.unwrap_err().to_string();
            let words = match env::var_os("CUDA_HOME") {
                Some(_) => ["cannot use NVRTC", "CUDA_HOME", "nvidia-cuda-nvrtc"],
                None => ["include has those of CUDA 11.8", "CUDA_HOME", "'nvidia-cuda-cccl"],
            };
            assert!(words.iter().all(|words| error.contains(words)), "{error}");
        });
    }
    let Some((real, _)) = real_nvrtc() else { return };
    let (root, off) = (tempfile::tempdir().unwrap(), ("GPU_FUTURES_SEARCH", Path::new("off")));
    copy_nvrtc(&real, root.path());
    install_headers(root.path().join("include"), 11_080, "older");
    rerun(&[("LD_LIBRARY_PATH", root.path()), off]);
    rerun(&[("CUDA_HOME", root.path()), off]);
}

/// Hard links where the file system allows, since the library has 100 MB.
fn copy_nvrtc(real: &Path, root: &Path) {
    install_nvrtc(real, root.join("lib"));
    for link in fs::read_dir(root.join("lib")).unwrap().map(|link| link.unwrap().path()) {
        if link.file_name().unwrap().to_string_lossy().starts_with("libnvrtc.so") {
            let file = link.canonicalize().unwrap();
            fs::remove_file(&link).unwrap();
            fs::hard_link(&file, &link).or_else(|_| fs::copy(&file, &link).map(drop)).unwrap();
        }
    }
}
