//! The toolkit's headers that belong to one release of NVRTC.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use crate::backend::nvidia::library::Version;
use crate::backend::nvidia::search;

/// The CUDA 12 wheels, other than `cuda_runtime`, that have headers which kernels include.
const WHEELS: [&str; 3] = ["cuda_cccl", "cuda_nvcc", "curand"];

/// The parts of the toolkit that PyTorch's wheels do not install. Each is listed with a subfolder
/// whose presence shows that the part is installed.
const PARTS: [(&str, &str); 2] = [("crt", "crt"), ("cccl", "cuda/std")];

pub(crate) struct Toolkit {
    release: Version,
    /// The folders to include from. There are none if the headers are not installed.
    pub(crate) folders: Vec<PathBuf>,
    /// The parts of the toolkit that those folders lack.
    lacking: Vec<&'static str>,
    /// The folders that were rejected, each with the release of the headers that it has, if any.
    rejected: Vec<(PathBuf, Option<Version>)>,
}

impl Toolkit {
    /// Searches for the headers next to `library`, and then wherever a toolkit may be installed.
    /// Takes the first location that has all parts, or else the first that has any. This blocks the
    /// calling thread.
    pub(crate) fn find(release: Version, library: Option<&Path>) -> Self {
        let files = library.into_iter().flat_map(|file| [Ok(file.to_owned()), file.canonicalize()]);
        let mut prefixes = Vec::new();
        for file in files.flatten() {
            // The prefix is usually the parent of the library's folder. It is one level higher for
            // Debian's `/usr/lib/x86_64-linux-gnu` and for Windows' `bin/x64`.
            prefixes.extend(file.ancestors().skip(2).take(2).map(Path::to_owned));
        }
        prefixes.extend(search::prefixes());

        let mut partial = None;
        let mut rejected = Vec::new();
        for (index, prefix) in prefixes.into_iter().enumerate() {
            let is_wheel = prefix.ends_with("cuda_nvrtc");
            let prefix = if is_wheel { prefix.with_file_name("cuda_runtime") } else { prefix };
            for (inner, folder) in search::with_targets(&prefix).into_iter().enumerate() {
                let folder = folder.join("include");
                let found = release_of(&folder);
                if found == Some(release) {
                    let folders = with_companions(folder);
                    if lacking(&folders).is_empty() {
                        return Self { release, folders, lacking: Vec::new(), rejected };
                    }
                    partial.get_or_insert(folders);
                    continue;
                }
                let is_worth_naming = found.is_some() || (index, inner) == (0, 0);
                if is_worth_naming && !rejected.iter().any(|(known, _)| *known == folder) {
                    rejected.push((folder, found));
                }
            }
        }
        let folders = partial.unwrap_or_default();
        Self { release, lacking: lacking(&folders), folders, rejected }
    }

    pub(crate) fn is_partial(&self) -> bool {
        !self.folders.is_empty() && !self.is_whole()
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.lacking.is_empty()
    }

    /// Returns advice on what to install when one of the toolkit's headers was not found.
    pub(crate) fn advice(&self) -> String {
        let release = self.release;
        let (wheels, suffix) = match release.major {
            ..=12 => (["runtime", "cccl", "nvcc"], "-cu12"),
            _ => (["runtime", "cccl", "crt"], ""),
        };
        let wheels = wheels.map(|wheel| format!("'nvidia-cuda-{wheel}{suffix}=={release}.*'"));
        let install_hint = format!(
            "install the CUDA {release} toolkit and set CUDA_HOME, or run `pip install {}` \
             (and nvidia-curand{suffix} for cuRAND's)",
            wheels.join(" ")
        );
        if self.is_whole() {
            return format!("If the header is one of NVIDIA's, {install_hint}.");
        }
        let mut text = format!(
            "The headers of CUDA {release}, which this NVRTC needs, are not all beside it, nor under \
             CUDA_HOME, CUDA_PATH, CONDA_PREFIX, /usr/local/cuda or the active Python's \
             site-packages:\n"
        );
        if let Some(folder) = self.folders.first() {
            text += &format!("  {} lacks {}\n", folder.display(), self.lacking.join(" and "));
        }
        for (folder, found) in &self.rejected {
            let has = found.map_or("none".to_owned(), |other| format!("those of CUDA {other}"));
            text += &format!("  {} has {has}\n", folder.display());
        }
        format!("{text}For NVIDIA's headers, {install_hint}.")
    }
}

fn lacking(folders: &[PathBuf]) -> Vec<&'static str> {
    let is_lacking = |(_, inner): &(_, &str)| !folders.iter().any(|it| it.join(inner).is_dir());
    PARTS.into_iter().filter(is_lacking).map(|(name, _)| name).collect()
}

fn release_of(include: &Path) -> Option<Version> {
    let file = std::fs::File::open(include.join("cuda_runtime_api.h")).ok()?;
    let number: i32 = BufReader::new(file)
        .lines()
        .map_while(Result::ok)
        .find_map(|line| line.strip_prefix("#define CUDART_VERSION")?.trim().parse().ok())?;
    Some(Version { major: number / 1000, minor: number % 1000 / 10 })
}

/// Returns `include` and the related include folders that exist. CUDA 13 keeps libcu++ in `cccl`,
/// and CUDA 12's wheels keep libcu++ and other libraries in separate folders.
fn with_companions(include: PathBuf) -> Vec<PathBuf> {
    let wheel = include.parent().filter(|prefix| prefix.ends_with("cuda_runtime"));
    let others = wheel.iter().flat_map(|wheel| WHEELS.map(|name| wheel.with_file_name(name)));
    let mut folders = vec![include.clone(), include.join("cccl")];
    folders.extend(others.map(|other| other.join("include")));
    // On Windows, `std::fs::canonicalize` starts a path with `\\?\`, which NVRTC cannot open.
    folders.into_iter().flat_map(dunce::canonicalize).filter(|folder| folder.is_dir()).collect()
}
