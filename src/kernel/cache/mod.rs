//! The process's cache of compiled CUDA C, for kernels and programs: in memory, and on disk.
//!
//! An entry's key covers the source, the headers, the options, the architecture and the compiler.
//! Source that includes a file other than its [headers](crate::KernelBuilder::header) is compiled
//! each time, since that file may have changed.

mod disk;
mod key;
mod memory;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use disk::Disk;
use memory::Memory;
use parking_lot::Mutex;

use crate::backend::Target;
use crate::backend::cuda::nvrtc::{Compiler, Source};
use crate::error::{Error, Result};
use crate::offload;

/// Never held during a compile, or any work on files.
static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(|| {
    let disk = Disk { directory: default_directory(), limit: 1 << 30 };
    Mutex::new(Cache { memory: Memory::new(64 << 20), disk, stats: Stats::default() })
});

struct Cache {
    memory: Memory,
    disk: Disk,
    stats: Stats,
}

/// What the cache has done in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that were answered from memory, or joined one under way.
    pub memory_hits: u64,
    /// Requests that were answered from disk.
    pub disk_hits: u64,
    /// Calls of the compiler, failed ones included.
    pub compiles: u64,
    /// Modules that were loaded on a GPU. Identical kernels that are live at once share one.
    pub loads: u64,
}

fn default_directory() -> Option<PathBuf> {
    let value = std::env::var_os("GPU_FUTURES_CACHE");
    let value = value.map(|value| value.to_str().map_or(value.clone(), |text| text.trim().into()));
    match value.filter(|value| !value.is_empty()) {
        Some(value) if value.eq_ignore_ascii_case("off") => None,
        Some(value) => Some(absolute(value.into())),
        None => Some(dirs::cache_dir()?.join("gpu-futures")),
    }
}

/// So that the cache does not move with the working directory.
fn absolute(path: PathBuf) -> PathBuf {
    std::path::absolute(&path).unwrap_or(path)
}

/// The counters.
pub fn stats() -> Stats {
    CACHE.lock().stats
}

/// The folder on disk, unless that part of the cache is off.
///
/// It starts as `GPU_FUTURES_CACHE`, which is a path or `off`, or else as `gpu-futures` in the
/// platform's cache folder.
pub fn directory() -> Option<PathBuf> {
    CACHE.lock().disk.directory.clone()
}

/// Uses another folder from now on, or none. It is made when it is first written.
///
/// Whoever can write to the folder can choose the code that the GPU runs.
pub fn set_directory(directory: Option<PathBuf>) {
    CACHE.lock().disk.directory = directory.map(absolute);
}

/// Limits the entries on disk, from the next write on. The limit starts as 1 GiB.
pub fn set_disk_limit(bytes: u64) {
    CACHE.lock().disk.limit = bytes;
}

/// Limits the entries in memory. The limit starts as 64 MiB.
pub fn set_memory_limit(bytes: usize) {
    CACHE.lock().memory.set_limit(bytes);
}

/// Removes all entries, from memory and from disk. Loaded kernels, other files in the folder and
/// the counters stay.
///
/// # Errors
///
/// [`Error::Invalid`] if an entry on disk cannot be removed. The others are.
///
/// # Cancel safety
///
/// Starts at the first poll. Once started, it finishes even if the future is dropped.
pub async fn clear() -> Result<()> {
    let disk = {
        let mut cache = CACHE.lock();
        cache.memory.clear();
        Disk { limit: 0, ..cache.disk.clone() }
    };
    let refused = |error| Error::invalid("kernel cache", format!("cannot clear it: {error}"));
    offload::run(move || disk.evict().map_err(refused)).await
}

pub(super) fn count_load() {
    CACHE.lock().stats.loads += 1;
}

/// The cubin or PTX of `source`. Blocks. Callers that ask for the same one at once share a compile.
pub(super) fn cubin(kernel: &str, source: &Source, target: Target) -> Result<Arc<[u8]>> {
    let compiler = Compiler::new(target)?;
    let compile = || {
        CACHE.lock().stats.compiles += 1;
        let _span = tracing::debug_span!("compile", kernel, %target).entered();
        tracing::debug!("compiling");
        compiler.compile(kernel, source).map(Arc::<[u8]>::from)
    };
    let Some(key) = key::of(source, target, compiler.identity()) else { return compile() };

    let (flight, disk) = {
        let mut cache = CACHE.lock();
        (cache.memory.flight(key), cache.disk.clone())
    };
    let mut led = false;
    let outcome = flight.get_or_init(|| {
        led = true;
        if let Some(cubin) = disk.read(&key) {
            CACHE.lock().stats.disk_hits += 1;
            return Ok(cubin);
        }
        compile().inspect(|cubin| disk.write(&key, cubin))
    });
    match (led, outcome) {
        (true, _) => CACHE.lock().memory.land(key, &flight),
        (false, Ok(_)) => CACHE.lock().stats.memory_hits += 1,
        (false, Err(_)) => {}
    }
    // The compile may have been for another entry point of the same source.
    outcome.clone().map_err(|error| match error {
        Error::Compile { log, .. } => Error::Compile { kernel: kernel.to_owned(), log },
        other => other,
    })
}
