//! Finds and loads NVIDIA's shared libraries. cudarc's loader is not used: it panics on a missing
//! library or symbol, and knows only the release that it was built for.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::{exit, search};
use crate::backend::Target;
use crate::error::{Error, Result};

/// The status that an optional function returns if its library lacks it.
pub(crate) const MISSING: u32 = u32::MAX;

/// A release of CUDA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version {
    pub(crate) major: i32,
    pub(crate) minor: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A library that stays loaded for the life of the process.
#[derive(Clone, Copy)]
pub(crate) struct Library {
    title: &'static str,
    handle: &'static libloading::Library,
}

impl Library {
    pub(crate) fn open(title: &'static str, file: impl AsRef<OsStr>) -> Option<Self> {
        static OPEN: Mutex<Vec<(OsString, Library)>> = Mutex::new(Vec::new());

        let _delay = exit::delay().ok()?;
        let file = file.as_ref();
        let mut open = OPEN.lock();
        if let Some((_, library)) = open.iter().find(|(known, _)| known == file) {
            return Some(*library);
        }
        // SAFETY: NVIDIA's libraries run nothing on loading that has preconditions.
        let handle = unsafe { libloading::Library::new(file) }.ok()?;
        exit::run_first();
        let library = Self { title, handle: Box::leak(Box::new(handle)) };
        open.push((file.to_owned(), library));
        Some(library)
    }

    /// # Safety
    ///
    /// `F` is the type of the function `name`.
    pub(crate) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise; the library is never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| Error::LibraryMissing {
            library: self.title,
            reason: format!("it has no function {name}; upgrade to CUDA 12.0 or later"),
        })
    }
}

/// The path of the library that `function` is in.
#[cfg(all(unix, feature = "compile"))]
pub(crate) fn file_of(function: *const std::ffi::c_void) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: `Dl_info` contains only pointers, which may be null.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: the second pointer is to a local, and the first is only compared.
    if unsafe { libc::dladdr(function, &mut info) } == 0 || info.dli_fname.is_null() {
        return None;
    }
    // SAFETY: the name is a C string that lives as long as the library, which is never unloaded.
    let path = unsafe { std::ffi::CStr::from_ptr(info.dli_fname) };
    std::path::absolute(OsStr::from_bytes(path.to_bytes())).ok()
}

#[cfg(all(not(unix), feature = "compile"))]
pub(crate) fn file_of(_: *const std::ffi::c_void) -> Option<PathBuf> {
    None
}

type Loaded<T> = Result<(Version, T)>;
/// A file that may be the library, and the result of loading it. The slot stays empty while the
/// file cannot be opened, so that a later use tries again.
type Candidate<T> = (PathBuf, OnceLock<Loaded<T>>);

/// One of a toolkit's libraries, of which several releases may be installed. Each release is
/// loaded only if the earlier ones were unsuitable.
pub(crate) struct Releases<T> {
    title: &'static str,
    files: [&'static str; 5],
    /// The file name prefix of the libraries that this library loads by name, on Unix and on
    /// Windows.
    companions: [&'static str; 2],
    /// The advice that an error gives on how to install the library.
    install_hint: &'static str,
    load: fn(&Library, &Path) -> Loaded<T>,
    /// Two lists of candidates: the bare file names, which the system looks up on the library path,
    /// and then the files that the crate's own search has found.
    candidates: [OnceLock<Vec<Candidate<T>>>; 2],
}

impl<T> Releases<T> {
    pub(crate) const fn new(
        title: &'static str,
        files: [&'static str; 5],
        companions: [&'static str; 2],
        install_hint: &'static str,
        load: fn(&Library, &Path) -> Loaded<T>,
    ) -> Self {
        Self {
            title,
            files,
            companions,
            install_hint,
            load,
            candidates: [const { OnceLock::new() }; 2],
        }
    }

    fn found(&self) -> impl Iterator<Item = &Loaded<T>> {
        let candidates = self.candidates.iter().zip([false, true]).flat_map(|(slot, searches)| {
            slot.get_or_init(|| {
                let names = || self.files.map(PathBuf::from).into();
                let files = if searches { search::libraries(&self.files) } else { names() };
                files.into_iter().map(|file| (file, OnceLock::new())).collect()
            })
        });
        candidates.filter_map(|(file, slot)| slot.get().or_else(|| self.open(file, slot)))
    }

    fn open<'a>(&self, file: &Path, slot: &'a OnceLock<Loaded<T>>) -> Option<&'a Loaded<T>> {
        let _delay = exit::delay().ok()?;
        // A release that is not on the library path may find its companion libraries only if they
        // are already loaded.
        if let Some(folder) = file.parent().filter(|_| file.is_absolute()) {
            let companions = self.companions.iter().flat_map(|it| search::entries(folder, it));
            companions.for_each(|companion| _ = Library::open(self.title, companion));
        }
        let library = Library::open(self.title, file)?;
        Some(slot.get_or_init(|| (self.load)(&library, file)))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Version, &T)> {
        self.found().flatten().map(|(version, library)| (*version, library))
    }

    /// Returns the error that explains why no release can be used for `target`.
    pub(crate) fn refusal(&self, driver: Option<Version>, target: Target) -> Error {
        let Self { title, files, install_hint, .. } = self;
        let mut versions: Vec<_> = self.iter().map(|(version, _)| version.to_string()).collect();
        versions.sort();
        versions.dedup();
        let reason = match self.found().next() {
            None => format!(
                "none of {} could be loaded from the library path, CUDA_HOME, CUDA_PATH, \
                 CONDA_PREFIX, /usr/local/cuda or the active Python's site-packages; {install_hint}",
                files.join(", ")
            ),
            Some(Err(error)) if versions.is_empty() => return error.clone(),
            Some(_) => format!(
                "{title} {} does not fit an {target} GPU{}; install a release that knows this GPU \
                 and is no newer than the driver",
                versions.join(" or "),
                driver
                    .map(|driver| format!(" with a driver for CUDA {driver}"))
                    .unwrap_or_default(),
            ),
        };
        Error::LibraryMissing { library: title, reason }
    }
}

/// Declares a table of C functions that return a status, and a `load` that looks them all up. An
/// optional function that the library lacks returns [`MISSING`].
macro_rules! functions {
    (@missing $($arg:ty),*) => {{
        unsafe extern "C" fn missing($(_: $arg),*) -> u32 {
            $crate::backend::nvidia::library::MISSING
        }
        missing
    }};
    (
        $vis:vis struct $table:ident { $(fn $name:ident($($arg:ty),*);)* }
        optional { $(fn $optional:ident($($optional_arg:ty),*);)* }
    ) => {
        #[allow(non_snake_case)]
        $vis struct $table {
            $($vis $name: unsafe extern "C" fn($($arg),*) -> u32,)*
            $($vis $optional: unsafe extern "C" fn($($optional_arg),*) -> u32,)*
        }

        impl $table {
            /// A table in which every function returns `MISSING`.
            #[allow(dead_code, reason = "only a table that another library fills in needs this")]
            pub(crate) const ABSENT: Self = Self {
                $($name: $crate::backend::nvidia::library::functions!(@missing $($arg),*),)*
                $($optional: $crate::backend::nvidia::library::functions!(@missing $($optional_arg),*),)*
            };

            pub(crate) fn load(
                library: &$crate::backend::nvidia::library::Library,
            ) -> $crate::error::Result<Self> {
                Ok(Self {
                    // SAFETY: the declarations are those of the library's header.
                    $($name: unsafe { library.function(stringify!($name)) }?,)*
                    // SAFETY: as above.
                    $($optional: unsafe { library.function(stringify!($optional)) }.unwrap_or(Self::ABSENT.$optional),)*
                })
            }
        }
    };
}
pub(crate) use functions;
