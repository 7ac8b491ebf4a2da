//! Finding the real compilers, which the stand-in needs in order to compile source.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// An installation of NVRTC.
#[derive(Debug, Hash)]
pub struct Nvrtc {
    /// The library `libnvrtc-builtins.so.MAJOR.MINOR`. It tells NVIDIA's NVRTC from a stub and from
    /// the stand-in, and its name gives the release.
    pub builtins: PathBuf,
}

impl Nvrtc {
    /// Looks on the library path, in the toolkit that the environment names, among the packages of
    /// the Python on `PATH`, and where the system installs a toolkit.
    pub fn find() -> Option<Self> {
        let prefixes = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().flat_map(paths);
        let of_toolkits = prefixes.flat_map(|prefix| [prefix.join("lib64"), prefix.join("lib")]);
        let debian = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
        let of_system = ["/usr/local/cuda/lib64", "/opt/cuda/lib64", &debian].map(PathBuf::from);
        Self::find_in(paths("LD_LIBRARY_PATH").into_iter().chain(of_toolkits))
            .or_else(|| Self::find_in(wheel_folders()))
            .or_else(|| Self::find_in(of_system))
    }

    /// Returns the newest NVRTC of the first folder that has one.
    pub fn find_in(folders: impl IntoIterator<Item = PathBuf>) -> Option<Self> {
        folders.into_iter().find_map(|folder| {
            let files = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
            let (_, builtins) = files.filter_map(|file| Some((release_of(&file)?, file))).max()?;
            Some(Self { builtins: std::path::absolute(builtins).ok()? })
        })
    }

    pub(crate) fn headers(&self) -> PathBuf {
        self.builtins.with_file_name("..").join("include")
    }
}

/// Returns AMD's hipRTC, from the library path or from an installation of ROCm.
pub fn find_hiprtc() -> Option<PathBuf> {
    let prefixes = ["ROCM_PATH", "HIP_PATH", "CONDA_PREFIX"]
        .into_iter()
        .flat_map(paths)
        .chain(["/opt/rocm".into()]);
    let folders =
        paths("LD_LIBRARY_PATH").into_iter().chain(prefixes.map(|prefix| prefix.join("lib")));
    // The stand-in's own hipRTC has no version in its file name, so a file that has one is AMD's.
    let mut files =
        folders.flat_map(|folder| [7, 6].map(|major| folder.join(format!("libhiprtc.so.{major}"))));
    std::path::absolute(files.find(|file| file.is_file())?).ok()
}

fn release_of(file: &Path) -> Option<(u32, u32)> {
    let version = file.file_name()?.to_str()?.strip_prefix("libnvrtc-builtins.so.")?;
    let (major, minor) = version.split_once('.')?;
    major.parse().ok().zip(minor.parse().ok())
}

/// Returns the folders of an environment variable. An empty entry is left out, since it would load
/// code from the working directory.
fn paths(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    env::split_paths(&value).filter(|path| !path.as_os_str().is_empty()).collect()
}

/// Returns the folders into which pip may have put the NVRTC of CUDA 13, or of CUDA 12.
fn wheel_folders() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stderr(Stdio::null());
    let output = python.output().map(|output| output.stdout).unwrap_or_default();
    let sites = output.split(|&byte| byte == b'\n').map(|line| Path::new(OsStr::from_bytes(line)));
    let inner = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];
    sites.filter(|site| site.is_absolute()).flat_map(|site| inner.map(|it| site.join(it))).collect()
}
