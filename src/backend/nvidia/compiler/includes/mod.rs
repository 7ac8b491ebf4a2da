//! The files that a source may read.
//!
//! NVRTC does not report which files it has read, and the cache must know them before a compile. So
//! every header that a file names is looked for in every folder, and every match counts as a file
//! that the source may read.

mod options;
mod scan;
pub(crate) mod supplied;
mod unit;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use scan::Header;
pub(crate) use unit::MAIN_FILE;

use crate::backend::Source;
use crate::util::text::clean;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Origin {
    /// The main source, a header that was given with it, or its options.
    Memory,
    /// A name that [`supplied::text`] knows.
    Supplied(String),
    /// A file on disk. The path of its folder is canonical, so that `..` cannot produce endlessly
    /// many paths to one file.
    Disk(PathBuf),
}

pub(crate) struct Includes<'a> {
    source: &'a Source,
    /// The user's folders, in the order in which NVRTC searches them.
    pub(crate) folders: Vec<PathBuf>,
    /// Returns the toolkit's include folders. It is called only if a header is looked for, since
    /// the first call searches the disk.
    toolkit: &'a dyn Fn() -> &'a [PathBuf],
    /// Whether the source names any header.
    pub(crate) needs_folders: bool,
    /// Whether the user's files mention namespace `std`, and so may need
    /// [`supplied::IMPLICIT_STD`].
    pub(crate) has_std: bool,
    /// Hashes the text of each file and the result of each search. This is `None` if the scan may
    /// have missed a file.
    hasher: Option<blake3::Hasher>,
    /// The files that have been found, numbered in the order in which they were found.
    found: FxHashMap<Origin, usize>,
    unread: Vec<Origin>,
    /// A cache of the file that each path names, since the toolkit's headers include the same files
    /// many times.
    on_disk: FxHashMap<PathBuf, Option<Origin>>,
    /// For each header name, the files to which NVRTC resolves that name. There can be several,
    /// because the result depends on the including file.
    resolutions: BTreeMap<String, BTreeSet<Origin>>,
    /// The cleaned text of each file that NVRTC would misread, such as a file with a byte order
    /// mark.
    cleaned: BTreeMap<PathBuf, String>,
}

impl<'a> Includes<'a> {
    /// Finds and reads every file that `source` may include. This blocks the calling thread.
    pub(crate) fn find(source: &'a Source, toolkit: &'a dyn Fn() -> &'a [PathBuf]) -> Self {
        let by_option = options::include_paths(&source.options).map(PathBuf::from);
        let mut this = Self {
            source,
            folders: by_option.chain(source.include_dirs.iter().cloned()).collect(),
            toolkit,
            needs_folders: false,
            has_std: false,
            hasher: Some(blake3::Hasher::new()),
            found: FxHashMap::default(),
            unread: Vec::new(),
            on_disk: FxHashMap::default(),
            resolutions: BTreeMap::new(),
            cleaned: BTreeMap::new(),
        };
        let (pre_includes, other_options) = options::split_pre_includes(&source.options);
        let given = source.headers.iter().map(|(_, text)| text);
        for text in [&source.text, &pre_includes].into_iter().chain(given).chain(&other_options) {
            this.follow(&Origin::Memory, text);
        }
        this.add(Origin::Supplied(supplied::IMPLICIT.to_owned()));
        this.read_all();
        // Only a source that uses `std` needs this header. Other sources thus avoid reading libcu++
        // each time the program starts.
        if this.has_std {
            this.add(Origin::Supplied(supplied::IMPLICIT_STD.to_owned()));
            this.read_all();
        }
        this
    }

    /// Whether the compiler may look for a header among the toolkit's.
    pub(crate) fn needs_toolkit(&self) -> bool {
        self.needs_folders || self.has_std
    }

    /// A hash of all that the compiler may read besides the source, unless that cannot be known.
    pub(crate) fn hash(&self) -> Option<blake3::Hash> {
        self.hasher.as_ref().map(blake3::Hasher::finalize)
    }

    /// Adds one field to the hash, with its length so that different splits hash differently.
    fn update(&mut self, field: &[u8]) {
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
        }
    }

    /// Returns the number of a file. If the file is new, it is queued to be read.
    fn add(&mut self, origin: Origin) -> usize {
        let next = self.found.len();
        *self.found.entry(origin).or_insert_with_key(|origin| {
            self.unread.push(origin.clone());
            next
        })
    }

    fn read_all(&mut self) {
        while let Some(origin) = self.unread.pop() {
            let text = match &origin {
                Origin::Disk(path) => self.read_file(path),
                Origin::Supplied(name) => supplied::text(name),
                Origin::Memory => unreachable!("no search finds a text in memory"),
            };
            match text {
                Some(text) => self.follow(&origin, &text),
                // The compile cannot be cached: NVRTC may skip the unreadable file, or the file may
                // be readable by the time NVRTC runs.
                None => self.hasher = None,
            }
        }
    }

    fn read_file(&mut self, path: &Path) -> Option<String> {
        let bytes = std::fs::read(path).ok()?;
        self.update(path.as_os_str().as_encoded_bytes());
        self.update(&bytes);
        let saved = String::from_utf8_lossy(&bytes);
        let text = clean(&saved);
        // NVRTC reads CRLF correctly, so a file with nothing else to clean needs no clean copy.
        if text != saved && text != saved.replace("\r\n", "\n") {
            self.cleaned.insert(path.to_owned(), text.clone());
        }
        Some(text)
    }

    /// Looks for each header that the `text` of `includer` names.
    fn follow(&mut self, includer: &Origin, text: &str) {
        let is_users = match includer {
            Origin::Memory => true,
            Origin::Supplied(_) => false,
            Origin::Disk(path) => !(self.toolkit)().iter().any(|folder| path.starts_with(folder)),
        };
        self.has_std |= is_users && text.contains("std::");
        if let Origin::Supplied(_) = includer {
            self.update(text.as_bytes());
        }
        for header in scan::headers(text) {
            self.needs_folders |= is_users;
            let (name, beside) = match (header, includer) {
                (Header::Quoted(name), Origin::Disk(path)) => (name, path.parent()),
                (Header::Quoted(name) | Header::Bracketed(name), _) => (name, None),
                (Header::Computed, _) => {
                    if !self.is_in_cccl(includer) {
                        self.hasher = None;
                    }
                    continue;
                }
            };
            let matches = self.matches(&name, beside);
            self.resolutions.entry(name).or_default().extend(matches.first().cloned());
            let numbers = Vec::from_iter(matches.into_iter().map(|origin| self.add(origin) as u64));
            self.update(bytemuck::cast_slice(&numbers));
        }
    }

    /// Whether `file` belongs to NVIDIA's C++ libraries, in which an `#include` of a macro names
    /// only the toolkit's own headers. That is not true of other libraries in the toolkit's folder,
    /// which on Debian is `/usr/include`.
    fn is_in_cccl(&self, file: &Origin) -> bool {
        let Origin::Disk(path) = file else { return false };
        let mut within =
            (self.toolkit)().iter().filter_map(|folder| path.strip_prefix(folder).ok());
        within.any(|path| ["cub", "cuda", "nv", "thrust"].iter().any(|it| path.starts_with(it)))
    }

    /// Returns all files that match `name`, in the order in which NVRTC searches for them.
    fn matches(&mut self, name: &str, beside: Option<&Path>) -> Vec<Origin> {
        if let Some(name) = name.strip_prefix(supplied::FOLDER) {
            return vec![Origin::Supplied(name.to_owned())];
        }
        let mut in_folder = |folder: &Path| {
            self.on_disk.entry(folder.join(name)).or_insert_with_key(|path| locate(path)).clone()
        };
        // An absolute name needs no folder.
        let root = Path::new(name).is_absolute().then_some(Path::new(""));
        let own = root.into_iter().chain(beside).chain(self.folders.iter().map(PathBuf::as_path));
        let mut all = Vec::from_iter(own.filter_map(&mut in_folder));
        all.extend(supplied::find(name).map(|name| Origin::Supplied(name.to_owned())));
        all.extend((self.toolkit)().iter().filter_map(|folder| in_folder(folder)));
        all
    }
}

fn locate(path: &Path) -> Option<Origin> {
    let folder = path.parent().filter(|_| path.is_file())?;
    let folder = dunce::canonicalize(Path::new(".").join(folder)).ok()?;
    Some(Origin::Disk(folder.join(path.file_name()?)))
}
