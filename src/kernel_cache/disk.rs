//! The disk cache, which has one file for each entry. It needs no locks: a file is renamed into
//! place only when complete, and a file that has been removed is a cache miss.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub(super) type Key = blake3::Hash;

/// An entry's file contains this line, then the checksum, and then the image.
const FORMAT: &[u8] = b"gpu-futures kernel, format 1\n";
const EXTENSION: &str = ".kernel";
const UNFINISHED: &str = ".gpu-futures-unfinished-";
/// An unfinished file of this age was left by a process that died.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub(super) struct Disk {
    pub(super) directory: Option<PathBuf>,
    pub(super) limit: u64,
}

/// The hash is keyed, so that an intact entry stored under another key's file name is a miss too.
fn checksum(key: &Key, image: &[u8]) -> [u8; blake3::OUT_LEN] {
    blake3::keyed_hash(key.as_bytes(), image).into()
}

fn path(directory: &Path, key: &Key) -> PathBuf {
    directory.join(format!("{key}{EXTENSION}"))
}

impl Disk {
    pub(super) fn read(&self, key: &Key) -> Option<Arc<[u8]>> {
        let path = path(self.directory.as_ref()?, key);
        let size = fs::metadata(&path).ok().filter(|file| file.is_file())?.len();
        if size > self.limit {
            return None;
        }
        let mut file = File::open(&path).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let entry = bytes.strip_prefix(FORMAT).and_then(<[u8]>::split_first_chunk);
        let Some((_, image)) = entry.filter(|(sum, image)| **sum == checksum(key, image)) else {
            tracing::warn!(path = %path.display(), "a cache entry is damaged, or of another format");
            return None;
        };
        // Eviction goes by modification time. Errors are ignored, since the folder may be
        // read-only.
        let _ = file.set_modified(SystemTime::now());
        Some(image.into())
    }

    /// Stores an entry, and evicts old ones. A failure is only logged, since its only effect is
    /// that the source is compiled again later.
    pub(super) fn write(&self, key: &Key, image: &[u8]) {
        let Some(directory) = &self.directory else { return };
        let entry = [FORMAT, &checksum(key, image), image].concat();
        let fits = entry.len() as u64 <= self.limit;
        let written = if fits { store(directory, key, &entry) } else { Ok(()) };
        if let Err(error) = written.and(self.evict()) {
            tracing::debug!(directory = %directory.display(), %error, "cannot write the cache");
        }
    }

    /// Removes the least recently used entries until the rest fit within the limit. Files that do
    /// not belong to the cache are left alone.
    pub(super) fn evict(&self) -> io::Result<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let unless_gone = |error: io::Error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Ok(()),
            kind => Err(io::Error::new(kind, format!("{}: {error}", directory.display()))),
        };
        let files = match fs::read_dir(directory) {
            Ok(files) => files.flatten(),
            Err(error) => return unless_gone(error),
        };
        let mut entries = Vec::new();
        for file in files {
            let (Ok(name), Ok(about)) = (file.file_name().into_string(), file.metadata()) else {
                continue;
            };
            let used = about.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            if name.strip_suffix(EXTENSION).is_some_and(|key| Key::from_hex(key).is_ok()) {
                entries.push((used, about.len().max(1), file.path()));
            } else if name.starts_with(UNFINISHED) && used.elapsed().is_ok_and(|t| t > ABANDONED) {
                let _ = fs::remove_file(file.path());
            }
        }
        entries.sort_unstable();
        let mut total = 0u64;
        let mut outcome = Ok(());
        for (_, size, path) in entries.into_iter().rev() {
            total = total.saturating_add(size);
            if total > self.limit {
                outcome = outcome.and(fs::remove_file(path).or_else(unless_gone));
            }
        }
        outcome
    }
}

/// Writes an entry's file. The file is not synced, because an entry that a crash leaves incomplete
/// fails its checksum.
fn store(directory: &Path, key: &Key, entry: &[u8]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    // Use the default permissions instead of tempfile's private ones, so that one user can fill a
    // cache folder for other users.
    let create = |path: &Path| File::create_new(path);
    let mut file = tempfile::Builder::new().prefix(UNFINISHED).make_in(directory, create)?;
    file.write_all(entry)?;
    file.persist(path(directory, key)).map(drop).map_err(|refused| refused.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disk(folder: &tempfile::TempDir, limit: u64) -> Disk {
        Disk { directory: Some(folder.path().to_owned()), limit }
    }

    #[test]
    fn any_change_to_an_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let disk = disk(&folder, 1000);
        let key = blake3::hash(b"a");
        let other = blake3::hash(b"b");
        disk.write(&key, b"a image");
        assert_eq!(disk.read(&key).as_deref(), Some(&b"a image"[..]));

        let file = path(folder.path(), &key);
        let sound = fs::read(&file).unwrap();
        for at in 0..sound.len() {
            let mut altered = sound.clone();
            altered[at] ^= 1;
            for bytes in [&altered, &sound[..at], &[&sound[..], b"\0"].concat()] {
                fs::write(&file, bytes).unwrap();
                assert_eq!(disk.read(&key), None);
            }
        }
        fs::write(path(folder.path(), &other), sound).unwrap();
        assert_eq!(disk.read(&other), None);
    }

    #[test]
    fn the_least_recently_used_and_the_abandoned_go() {
        let folder = tempfile::tempdir().unwrap();
        let disk = disk(&folder, 2500);
        let keys = [b"a", b"b", b"c"].map(|name| blake3::hash(name));
        let age = |path: &Path, hours| {
            let file = File::options().append(true).create(true).open(path).unwrap();
            file.set_modified(SystemTime::now() - ABANDONED * hours).unwrap();
        };
        for (key, hours) in keys.iter().zip([3, 2]) {
            disk.write(key, &[0; 1000]);
            age(&path(folder.path(), key), hours);
        }
        let others = [format!("{UNFINISHED}1"), format!("{UNFINISHED}2"), "my.kernel".to_owned()];
        let others = others.map(|name| folder.path().join(name));
        others.iter().zip([2, 0, 9]).for_each(|(path, hours)| age(path, hours));

        disk.read(&keys[0]).unwrap();
        disk.write(&keys[2], &[0; 1000]);
        disk.write(&keys[1], &[0; 3000]);
        assert_eq!(keys.map(|key| disk.read(&key).is_some()), [true, false, true]);
        assert_eq!(others.map(|path| path.exists()), [false, true, true]);
    }
}
