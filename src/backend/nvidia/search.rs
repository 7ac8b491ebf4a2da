//! Where NVIDIA's libraries and headers may be installed, apart from the library path.

use std::env;
use std::path::{Path, PathBuf};

/// Returns the entries of `folder` whose names start with `prefix`, in reverse alphabetical order.
pub(crate) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort_unstable_by(|a, b| b.cmp(a));
    paths
}

/// Returns the absolute paths in an environment variable. Relative paths are skipped, because they
/// would load code from the working directory.
pub(crate) fn paths(variable: &str) -> Vec<PathBuf> {
    let value = env::var_os(variable).unwrap_or_default();
    let trimmed = |path: PathBuf| path.to_str().map_or(path.clone(), |text| text.trim().into());
    env::split_paths(&value).map(trimmed).filter(|path| path.is_absolute()).collect()
}

/// Whether the user wants libraries to come from the library path alone.
pub(crate) fn is_off() -> bool {
    env::var("GPU_FUTURES_SEARCH").is_ok_and(|value| value.trim().eq_ignore_ascii_case("off"))
}

/// Folders that may hold a toolkit's `lib` and `include`, in the order of preference. They need not
/// exist.
pub(crate) fn prefixes() -> Vec<PathBuf> {
    if is_off() {
        return Vec::new();
    }
    let mut all = [paths("CUDA_HOME"), paths("CUDA_PATH")].concat();
    for conda in paths("CONDA_PREFIX") {
        all.push(if cfg!(windows) { conda.join("Library") } else { conda });
    }
    let activated = [paths("VIRTUAL_ENV"), paths("CONDA_PREFIX")].concat().into_iter().next();
    let sites = activated.iter().flat_map(|prefix| site_packages(prefix, "python3"));
    all.extend(wheels(paths("PYTHONPATH").into_iter().chain(sites)));
    if cfg!(unix) {
        all.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
        all.extend(entries(Path::new("/usr/local"), "cuda-"));
    }
    // A container often installs wheels into the Python on `PATH` and activates no environment. If
    // an environment is activated, the wheels of any other Python belong to another project and are
    // not searched.
    if activated.is_none() {
        all.extend(wheels(python_on_path().iter().flat_map(|python| sites_of(python))));
    }
    unique(all)
}

/// The Python that a shell would run.
fn python_on_path() -> Option<PathBuf> {
    let name = if cfg!(windows) { "python.exe" } else { "python3" };
    let python = paths("PATH").into_iter().map(|bin| bin.join(name)).find(|it| it.is_file())?;
    let folder = python.parent()?;
    if !folder.ends_with("shims") {
        return Some(python);
    }
    // pyenv's shim runs the version that is named by `PYENV_VERSION`, or else by pyenv's `version`
    // file.
    let root = folder.parent()?;
    let in_file = || std::fs::read_to_string(root.join("version")).ok();
    let named = env::var("PYENV_VERSION").ok().or_else(in_file)?;
    let version = named.trim().split([':', '\n', '\r']).next()?;
    Some(root.join("versions").join(version).join("bin").join(name))
}

/// The folders that `pip install` uses with `python`.
fn sites_of(python: &Path) -> Vec<PathBuf> {
    let is_in_bin =
        python.parent().is_some_and(|it| it.ends_with("bin") || it.ends_with("Scripts"));
    let Some(prefix) = python.ancestors().nth(1 + usize::from(is_in_bin)) else {
        return Vec::new();
    };
    if cfg!(windows) || prefix.join("pyvenv.cfg").is_file() {
        return site_packages(prefix, "python3");
    }
    // Several Python versions may share these prefixes. The interpreter's file name, with links
    // resolved, tells which version this is.
    let real = python.canonicalize().unwrap_or_default();
    let Some(version) = real.file_name().and_then(|name| name.to_str()) else { return Vec::new() };
    let of_user = env::home_dir().map(|home| home.join(".local"));
    let prefixes = of_user.into_iter().chain([prefix.join("local"), prefix.to_owned()]);
    prefixes.flat_map(|prefix| site_packages(&prefix, version)).collect()
}

/// Returns the package folders that Python may have under `prefix`. `version` is the start of the
/// name of a folder under `lib`, such as `python3.12`.
fn site_packages(prefix: &Path, version: &str) -> Vec<PathBuf> {
    let libraries = entries(&prefix.join("lib"), version).into_iter().chain([prefix.join("Lib")]);
    libraries.flat_map(|lib| ["site-packages", "dist-packages"].map(|it| lib.join(it))).collect()
}

/// Returns the folders of NVIDIA's wheels. CUDA 13's wheels share `nvidia/cu13`. CUDA 12's wheels
/// have a folder each, such as `nvidia/cublas`.
fn wheels(site_packages: impl Iterator<Item = PathBuf>) -> impl Iterator<Item = PathBuf> {
    site_packages.flat_map(|site| entries(&site.join("nvidia"), "cu"))
}

/// Returns `prefix` and its `targets` subfolder for this platform, where toolkits and conda keep
/// the real files.
pub(crate) fn with_targets(prefix: &Path) -> Vec<PathBuf> {
    let name = if cfg!(target_arch = "aarch64") { "sbsa" } else { env::consts::ARCH };
    vec![prefix.to_owned(), prefix.join(format!("targets/{name}-linux"))]
}

/// The existing library files under [`prefixes`] that have one of these names.
pub(crate) fn libraries(names: &[&str]) -> Vec<PathBuf> {
    // On Windows, CUDA 13's toolkit has its libraries in `bin/x64`, and its wheels in `bin/x86_64`.
    let inner: &[&str] =
        if cfg!(windows) { &["bin", "bin/x64", "bin/x86_64"] } else { &["lib64", "lib"] };
    let prefixes = prefixes().into_iter().flat_map(|prefix| with_targets(&prefix));
    let folders = prefixes.flat_map(|prefix| inner.iter().map(move |inner| prefix.join(inner)));
    let files = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    files.filter(|file| file.is_file()).collect()
}

/// Removes duplicate paths, and keeps the first of each.
pub(crate) fn unique(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut seen = rustc_hash::FxHashSet::default();
    paths.retain(|path| seen.insert(path.clone()));
    paths
}
