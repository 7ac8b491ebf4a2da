//! Unpacking the shared libraries, which the loader can only take from files.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::Nvrtc;

include!(concat!(env!("OUT_DIR"), "/files.rs"));

/// A folder that is laid out like a CUDA toolkit, and has the stand-in for NVIDIA's libraries.
#[derive(Debug)]
pub struct Installation {
    root: PathBuf,
}

impl Installation {
    /// Unpacks whatever is missing into a folder of `parent` that belongs to this build and `nvrtc`.
    /// Several processes may do so at once.
    pub fn new(parent: &Path, nvrtc: Option<&Nvrtc>) -> io::Result<Self> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((HASH, nvrtc));
        let root = std::path::absolute(parent)?.join(format!("{hash:016x}"));
        for (name, bytes) in FILES {
            write_unless_whole(&root.join(name), bytes)?;
        }
        for (name, target) in LINKS {
            link(Path::new(target), &root.join(name))?;
        }
        fs::create_dir_all(root.join("hip"))?;
        let driver = Path::new("../lib").join(DRIVER);
        for name in
            ["hip/libamdhip64.so", "hip/libhiprtc.so", "hip/libamd_comgr.so", "lib/libamd_comgr.so"]
        {
            link(&driver, &root.join(name))?;
        }
        // A program may look for the toolkit's headers beside the NVRTC that it has loaded.
        if let Some(nvrtc) = nvrtc {
            link(&nvrtc.headers(), &root.join("include"))?;
        }
        Ok(Self { root })
    }

    /// The folder itself.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder for `LD_LIBRARY_PATH`.
    pub fn libraries(&self) -> PathBuf {
        self.root.join("lib")
    }

    /// A second folder for `LD_LIBRARY_PATH`, which has the stand-in under the names of AMD's libraries.
    pub fn hip_libraries(&self) -> PathBuf {
        self.root.join("hip")
    }

    /// The folder for the linker's `LIBRARY_PATH`.
    pub fn stubs(&self) -> PathBuf {
        // GCC tries `../lib` ahead of each such folder, and must not find the loader's folder there.
        self.root.join("stubs/lib")
    }

    /// The one library that has the functions of all the others.
    pub fn driver(&self) -> PathBuf {
        self.libraries().join(DRIVER)
    }
}

fn write_unless_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    let folder = path.parent().expect("each file is in a folder");
    fs::create_dir_all(folder)?;
    // Renaming keeps other processes from loading half of a file.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(fs::Permissions::from_mode(0o755))?;
    file.persist(path)?;
    Ok(())
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    match symlink(target, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}
