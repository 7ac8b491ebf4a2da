//! The process's cache of compiled source, for kernels and programs: in memory, and on disk.
//!
//! The [toolchain](crate::backend::Toolchain) gives each entry its key. For CUDA C the key covers
//! the source, every file that it may include, the options, the template instances, the
//! architecture and the compiler.

mod disk;

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use disk::{Disk, Key};
use lru::LruCache;
use parking_lot::Mutex;

use crate::backend::{Source, Toolchain};
use crate::error::{Error, Result};
use crate::util::load_once::LoadOnce;
use crate::util::nvtx;
use crate::util::offload;

/// This lock is never held during a compile or during file I/O.
static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(|| {
    let disk = Disk { directory: default_directory(), limit: 1 << 30 };
    let memory = LruCache::unbounded();
    let stats = Stats::default();
    Mutex::new(Cache { memory, memory_limit: 64 << 20, disk, stats })
});

/// The lookups and compiles that are under way.
static PENDING: LazyLock<LoadOnce<Key, Arc<[u8]>>> = LazyLock::new(LoadOnce::default);

struct Cache {
    memory: LruCache<Key, Arc<[u8]>>,
    memory_limit: usize,
    disk: Disk,
    stats: Stats,
}

impl Cache {
    fn remember(&mut self, key: Key, image: &Arc<[u8]>) {
        self.memory.put(key, Arc::clone(image));
        self.evict();
    }

    fn evict(&mut self) {
        let mut bytes: usize = self.memory.iter().map(|(_, image)| image.len()).sum();
        while bytes > self.memory_limit
            && let Some((_, image)) = self.memory.pop_lru()
        {
            bytes -= image.len();
        }
    }
}

/// What the cache has done in this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that were answered from memory, or that shared the result of a request in progress.
    pub memory_hits: u64,
    /// Requests that were answered from disk.
    pub disk_hits: u64,
    /// Calls of the compiler, failed ones included.
    pub compiles: u64,
    /// Modules that were loaded on a device. Live kernels from the same code share one load, unless
    /// that code has writable variables.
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

/// Makes `path` absolute, so that a later change of the working directory does not affect it.
pub(crate) fn absolute(path: PathBuf) -> PathBuf {
    std::path::absolute(&path).unwrap_or(path)
}

/// Returns the cache's counters.
pub fn stats() -> Stats {
    CACHE.lock().stats
}

/// The folder on disk, unless that part of the cache is off.
///
/// The initial value comes from the environment variable `GPU_FUTURES_CACHE`, which is a path or
/// `off`. Without that variable, the folder is `gpu-futures` in the platform's cache folder.
pub fn directory() -> Option<PathBuf> {
    CACHE.lock().disk.directory.clone()
}

/// Sets the folder on disk, or turns the disk cache off with `None`. The folder is created at the
/// first write.
///
/// Whoever can write to the folder can choose the code that the GPU runs.
pub fn set_directory(directory: Option<PathBuf>) {
    CACHE.lock().disk.directory = directory.map(absolute);
}

/// Limits the total size of the entries on disk, from the next write on. The default is 1 GiB.
pub fn set_disk_limit(bytes: u64) {
    CACHE.lock().disk.limit = bytes;
}

/// Limits the total size of the entries in memory. The default is 64 MiB.
pub fn set_memory_limit(bytes: usize) {
    let mut cache = CACHE.lock();
    cache.memory_limit = bytes;
    cache.evict();
}

/// Removes all entries, from memory and from disk. Loaded kernels, other files in the folder and
/// the counters stay.
///
/// # Errors
///
/// [`Error::System`] if an entry on disk cannot be removed. The other entries are still removed.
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
    let refused = |error| Error::system("clear the kernel cache", error);
    offload::start()?;
    offload::run(move || disk.evict().map_err(refused)).await
}

pub(crate) fn count_load() {
    CACHE.lock().stats.loads += 1;
}

/// Returns the image that `source` compiles to. Callers that ask for the same image at once share a
/// compile.
pub(crate) async fn image(
    toolchain: &Arc<dyn Toolchain>,
    kernel: &str,
    source: Source,
) -> Result<Arc<[u8]>> {
    let request =
        Arc::new(Request { toolchain: Arc::clone(toolchain), kernel: kernel.into(), source });
    let asked = Arc::clone(&request);
    let Some(key) = offload::LOOKUPS.run(move || asked.key()).await? else {
        return offload::COMPILERS.run(move || request.compile()).await;
    };
    let find = async move {
        match offload::LOOKUPS.run(move || Ok(stored(key))).await? {
            Some(image) => Ok(image),
            None => offload::COMPILERS.run(move || request.compile_and_store(key)).await,
        }
    };
    let (image, is_first) =
        PENDING.get_or_spawn(key, find).await.map_err(|error| error.for_kernel(kernel))?;
    PENDING.retain(|pending, _| *pending != key);
    CACHE.lock().stats.memory_hits += u64::from(!is_first);
    Ok(image)
}

/// Returns the images of built-in kernels, which are compiled at the same time. This blocks the calling thread.
#[cfg(feature = "hip")]
pub(crate) fn images_blocking(
    toolchain: Arc<dyn Toolchain>,
    sources: Vec<Source>,
) -> Result<Vec<Arc<[u8]>>> {
    offload::start()?;
    let (sender, receiver) = std::sync::mpsc::channel();
    offload::spawn_task(async move {
        let images =
            sources.into_iter().map(|source| image(&toolchain, "built-in kernels", source));
        drop(sender.send(futures_util::future::try_join_all(images).await));
    });
    receiver
        .recv()
        .unwrap_or_else(|_| Err(Error::HostPanic { message: "on a helper thread".to_owned() }))
}

/// Looks for the entry in memory, and then on disk. This blocks the calling thread.
fn stored(key: Key) -> Option<Arc<[u8]>> {
    let mut cache = CACHE.lock();
    if let Some(image) = cache.memory.get(&key).cloned() {
        cache.stats.memory_hits += 1;
        return Some(image);
    }
    let disk = cache.disk.clone();
    drop(cache);
    let image = disk.read(&key)?;
    let mut cache = CACHE.lock();
    cache.stats.disk_hits += 1;
    cache.remember(key, &image);
    Some(image)
}

/// A source to be compiled. All of its methods block the calling thread.
struct Request {
    toolchain: Arc<dyn Toolchain>,
    kernel: String,
    source: Source,
}

impl Request {
    /// Returns `None` if the source cannot be cached.
    fn key(&self) -> Result<Option<Key>> {
        // The hash is keyed by the language, so that one toolchain's key cannot find another's
        // image.
        let language = blake3::hash(self.toolchain.language().as_bytes());
        let given = self.toolchain.cache_key(&self.source)?;
        Ok(given.map(|given| blake3::keyed_hash(language.as_bytes(), &given)))
    }

    fn compile(&self) -> Result<Arc<[u8]>> {
        let Self { toolchain, kernel, source } = self;
        CACHE.lock().stats.compiles += 1;
        let _span = tracing::debug_span!("compile", kernel, target = %toolchain.target()).entered();
        tracing::debug!("compiling");
        let _range = nvtx::Range::start(|| format!("compile {kernel}"));
        toolchain.compile(kernel, source).map(Arc::from)
    }

    fn compile_and_store(&self, key: Key) -> Result<Arc<[u8]>> {
        let image = self.compile()?;
        // Compute the key again. If a header changed during the compile, the image may reflect a
        // change that `key` does not, and must not be cached.
        if self.key()? == Some(key) {
            let disk = CACHE.lock().disk.clone();
            disk.write(&key, &image);
            CACHE.lock().remember(key, &image);
        }
        Ok(image)
    }
}
