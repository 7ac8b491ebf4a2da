//! The C and C++ headers that NVRTC lacks.

use std::path::PathBuf;
use std::{fs, io};

use tempfile::TempDir;

use super::unit::named;

/// Under this folder, a supplied header cannot be shadowed by one of the user's.
pub(crate) const FOLDER: &str = "gpu-futures/";
/// The header that declares what `nvcc` implicitly declares in every file.
pub(crate) const IMPLICIT: &str = "implicit.h";
/// The header with the rest of `nvcc`'s implicit declarations, for a file that uses namespace
/// `std`.
pub(crate) const IMPLICIT_STD: &str = "implicit_std.h";

/// The text of each header that the crate implements itself, and the names under which it can be
/// included. These versions of the C library's headers need no toolkit, and compile far faster than
/// libcu++'s versions.
const IMPLEMENTED: [(&str, &[&str]); 11] = [
    (include_str!("headers/cub.h"), &["cub/cub.cuh"]),
    (include_str!("headers/algorithm.h"), &["algorithm"]),
    (include_str!("headers/float.h"), &["float.h", "cfloat"]),
    (include_str!("headers/limits.h"), &["limits.h", "climits"]),
    (include_str!("headers/math.h"), &["math.h", "cmath"]),
    (include_str!("headers/stddef.h"), &["stddef.h", "cstddef"]),
    (include_str!("headers/stdint.h"), &["stdint.h", "cstdint", "inttypes.h", "cinttypes"]),
    (include_str!("headers/stdio.h"), &["stdio.h", "cstdio"]),
    (include_str!("headers/stdlib.h"), &["stdlib.h", "cstdlib"]),
    (include_str!("headers/string.h"), &["string.h", "cstring"]),
    ("", EMPTY),
];

/// Headers that are supplied as empty files. The declarations of the first few are built into
/// NVRTC. The rest are host-only: a file may include them, and fails to compile only if it uses
/// what they declare.
#[rustfmt::skip]
const EMPTY: &[&str] = &[
    "assert.h", "cassert", "initializer_list", "new", "stdarg.h", "cstdarg", "stdbool.h",
    "chrono", "ctime", "deque", "exception", "fstream", "iomanip", "iosfwd", "iostream", "list",
    "map", "memory", "mutex", "ostream", "random", "set", "sstream", "stdexcept", "string",
    "sys/time.h", "thread", "time.h", "unistd.h", "unordered_map", "unordered_set", "vector",
];

/// Headers that include their libcu++ counterpart, and make its names available in namespace `std`.
#[rustfmt::skip]
const FORWARDED: &[&str] = &[
    "array", "atomic", "bit", "complex", "concepts", "functional", "iterator", "limits", "numbers",
    "numeric", "optional", "ratio", "span", "tuple", "type_traits", "utility", "variant",
];

fn names() -> impl Iterator<Item = &'static str> {
    IMPLEMENTED.iter().flat_map(|(_, names)| *names).chain(FORWARDED).copied()
}

/// Returns the primary name of the supplied header that `#include <name>` finds. That is the first
/// of the header's names.
pub(crate) fn find(name: &str) -> Option<&'static str> {
    let written =
        IMPLEMENTED.iter().find(|(_, names)| names.contains(&name)).map(|(_, names)| names[0]);
    written.or_else(|| FORWARDED.iter().copied().find(|known| *known == name))
}

pub(crate) fn text(name: &str) -> Option<String> {
    match name {
        IMPLICIT => return Some(include_str!("headers/implicit.h").to_owned()),
        IMPLICIT_STD => return Some(include_str!("headers/implicit_std.h").to_owned()),
        _ => {}
    }
    if FORWARDED.contains(&name) {
        return Some(format!(
            "#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        ));
    }
    IMPLEMENTED.iter().find(|(_, names)| names[0] == name).map(|(text, _)| (*text).to_owned())
}

/// A temporary folder that has all of the headers.
pub(crate) struct Written {
    /// The folder for NVRTC's include path.
    pub(crate) path: PathBuf,
    _root: TempDir,
}

/// Writes all supplied headers to a new temporary folder. This blocks the calling thread.
pub(crate) fn write_all() -> io::Result<Written> {
    // A container with a read-only root still has `/dev/shm`.
    let root = TempDir::new().or_else(|error| TempDir::new_in("/dev/shm").or(Err(error)))?;
    // The headers are nested 16 folders deep, so that `#include "../config.h"` cannot find another
    // program's file in the temporary directory.
    let folder = root.path().join("in/".repeat(16));
    let write = |name: &str, text: String| {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&folder))?;
        fs::write(path, text)
    };
    for name in names().chain([IMPLICIT, IMPLICIT_STD]) {
        if let Some(text) = text(name) {
            let own_name = format!("{FOLDER}{name}");
            write(&own_name, named(&own_name, &text))?;
        }
        if let Some(first_name) = find(name) {
            write(name, format!("#include <{FOLDER}{first_name}>\n"))?;
        }
    }
    Ok(Written { path: folder, _root: root })
}
