//! A toolchain that a test can count and pause. Its source is a list of names, and each name is a kernel that
//! cannot be launched. `examples/opencl` has a real language.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, RwLock};

use gpu_futures::backend::fused::FusedLoop;
use gpu_futures::backend::{
    Backend, Function, ImageLoader, LaunchLimits, LoadedModule, Loader, LoopGenerator, Progress,
    Queue, QueueOptions, Source, Toolchain,
};
use gpu_futures::{Error, Result, Target};

use super::calling::Calling;

#[derive(Clone, Default)]
pub struct Names {
    /// Compiles wait while the test has locked this for writing.
    pub pause: Arc<RwLock<()>>,
    pub lookups: Arc<AtomicUsize>,
    pub compiles: Arc<AtomicUsize>,
    pub loads: Arc<AtomicUsize>,
}

// SAFETY: its queues are those of `Calling`, and it is never lost.
unsafe impl Backend for Names {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Calling.queue(options, progress)
    }

    fn capacity(&self) -> usize {
        Calling.capacity()
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Images(self))
    }
}

impl ImageLoader for Names {
    fn target(&self) -> Option<Target> {
        None
    }

    fn toolchain(&self) -> Arc<dyn Toolchain> {
        Arc::new(self.clone())
    }

    fn load(&self, _: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>> {
        self.loads.fetch_add(1, SeqCst);
        Ok(Arc::new(Kernels::new(image)))
    }
}

impl Toolchain for Names {
    fn language(&self) -> &str {
        "names"
    }

    fn target(&self) -> String {
        "any".to_owned()
    }

    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        self.compiles.fetch_add(1, SeqCst);
        drop(self.pause.read());
        if source.text.trim().is_empty() {
            return Err(Error::Compile { kernel: kernel.into(), log: "no names".to_owned() });
        }
        Ok(source.text.clone().into())
    }

    fn needs(&self) -> &'static str {
        "`source`"
    }

    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        self.lookups.fetch_add(1, SeqCst);
        Ok(Some(source.text.clone().into()))
    }

    fn loop_generator(&self) -> Option<&dyn LoopGenerator> {
        Some(self)
    }
}

impl LoopGenerator for Names {
    /// Different loops get different sources, as they would in a real language.
    fn generate(&self, fused: &FusedLoop) -> Result<Source> {
        let mut source = Source::default();
        source.text = format!("{} {fused:?}", FusedLoop::NAME);
        Ok(source)
    }
}

/// A module that has a kernel for each word of its image.
pub struct Kernels(String);

impl Kernels {
    pub fn new(image: &[u8]) -> Self {
        Self(String::from_utf8_lossy(image).into_owned())
    }
}

impl LoadedModule for Kernels {
    fn function(&self, name: &str) -> Result<Function> {
        if self.0.split_whitespace().all(|known| known != name) {
            return Err(Error::entry_not_found(name, Vec::new()));
        }
        Ok(Function::new(name, None, LaunchLimits::default(), ()))
    }
}
