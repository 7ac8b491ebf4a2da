//! Finding NVIDIA's shared libraries. cudarc panics on a missing library or symbol, so we look
//! before it does.

use crate::error::{Error, Result};

/// A library that stays loaded for the life of the process.
pub(super) struct Library {
    title: &'static str,
    handle: &'static libloading::Library,
}

impl Library {
    /// Loads the first of `files` that the system can find.
    pub(super) fn open(title: &'static str, files: &[&str], cure: &str) -> Result<Self> {
        // SAFETY: NVIDIA's libraries run nothing on loading that has preconditions.
        let found = files.iter().find_map(|file| unsafe { libloading::Library::new(*file) }.ok());
        let handle = found.ok_or_else(|| Error::LibraryMissing {
            library: title,
            reason: format!("none of {} could be loaded; {cure}", files.join(", ")),
        })?;
        Ok(Self { title, handle: Box::leak(Box::new(handle)) })
    }

    /// # Safety
    ///
    /// `F` is the type of the function `name`.
    pub(super) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise; the library is never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| Error::LibraryMissing {
            library: self.title,
            reason: format!("it has no function {name}; upgrade to CUDA 12.0 or later"),
        })
    }
}

/// Declares a table of C functions that return a status, and a `load` that looks them all up.
macro_rules! functions {
    (struct $table:ident { $(fn $name:ident($($arg:ty),*);)* }) => {
        #[allow(non_snake_case)]
        struct $table {
            $($name: unsafe extern "C" fn($($arg),*) -> u32,)*
        }

        impl $table {
            fn load(library: &$crate::backend::cuda::library::Library) -> $crate::error::Result<Self> {
                // SAFETY: the declarations are those of the library's header.
                Ok(Self { $($name: unsafe { library.function(stringify!($name)) }?,)* })
            }
        }
    };
}
pub(super) use functions;
