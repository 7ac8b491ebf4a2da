//! Where AMD's libraries may be installed.

use std::path::PathBuf;

use crate::backend::nvidia::library::Library;
use crate::backend::nvidia::search;
use crate::error::{Error, Result};

/// Opens the first of `files` that is on the library path, or else in an installation of ROCm.
pub(super) fn open(title: &'static str, files: &[&str]) -> Result<Library> {
    if !cfg!(target_os = "linux") {
        let reason = "this crate supports HIP only on Linux".to_owned();
        return Err(Error::LibraryMissing { library: title, reason });
    }
    let named = ["ROCM_PATH", "HIP_PATH", "CONDA_PREFIX"].into_iter().flat_map(search::paths);
    let prefixes = named.chain(["/opt/rocm".into()]).filter(|_| !search::is_off());
    let folders = prefixes.map(|prefix| prefix.join("lib"));
    let folders = [PathBuf::new()].into_iter().chain(folders);
    let mut paths = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    paths.find_map(|path| Library::open(title, path)).ok_or_else(|| Error::LibraryMissing {
        library: title,
        reason: format!(
            "none of {} could be loaded from the library path, ROCM_PATH, HIP_PATH, CONDA_PREFIX or \
             /opt/rocm; install ROCm 6 or later",
            files.join(", ")
        ),
    })
}
