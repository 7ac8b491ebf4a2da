//! Keeping programs by key, and compiling each once for a target.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::bindings::Bindings;
use super::code::{self, Artifact};
use super::executable::Executable;
use super::plan::Plan;
use super::{Key, Program, Scheduler};
use crate::backend::{Target, Toolchain};
use crate::completion::Completion;
use crate::current::{current_device, in_callers_context};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::util::load_once::LoadOnce;
use crate::util::offload;

/// Stores programs and their compiled code. This is a cheap handle.
#[derive(Clone, Default)]
pub struct Compiler(Arc<Inner>);

#[derive(Default)]
struct Inner {
    programs: RwLock<FxHashMap<Key, Arc<Registered>>>,
    compiles: AtomicU64,
    hits: AtomicU64,
    graphs: Arc<AtomicU64>,
}

struct Registered {
    program: Program,
    plan: OnceLock<Arc<Plan>>,
    /// The compiled code, by language and target. The key is `None` for the host.
    compiled: LoadOnce<Option<[String; 2]>, Arc<[Artifact]>>,
    loads: LoadOnce<Device, Executable>,
}

/// What a [`Compiler`] has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CompilerStats {
    /// The programs that are registered now.
    pub programs: usize,
    /// How often a program was compiled for a target. This includes compiles whose kernels were
    /// found in the [kernel cache](crate::kernel_cache).
    pub compiles: u64,
    /// How often a request found its program compiled, or being compiled.
    pub hits: u64,
    /// How many graphs [`Scheduler::Replay`] has captured.
    pub graphs: u64,
}

impl Compiler {
    /// A compiler with no programs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stores `program`, unless an equal program is already stored, and returns its key. Nothing is
    /// compiled yet.
    pub fn register(&self, program: &Program) -> Key {
        self.0.programs.write().entry(program.key()).or_insert_with(|| {
            Arc::new(Registered {
                program: program.clone(),
                plan: OnceLock::new(),
                compiled: LoadOnce::default(),
                loads: LoadOnce::default(),
            })
        });
        program.key()
    }

    /// Forgets all programs, whose keys are then unknown. Queued runs and [`Executable`]s are not
    /// affected, and neither is the [kernel cache](crate::kernel_cache).
    pub fn clear(&self) {
        let programs = std::mem::take(&mut *self.0.programs.write());
        drop(programs);
    }

    /// Returns the compiler's counters.
    pub fn stats(&self) -> CompilerStats {
        let Inner { programs, compiles, hits, graphs } = &*self.0;
        CompilerStats {
            programs: programs.read().len(),
            compiles: compiles.load(Relaxed),
            hits: hits.load(Relaxed),
            graphs: graphs.load(Relaxed),
        }
    }

    fn find(&self, key: Key) -> Result<Arc<Registered>> {
        let found = self.0.programs.read().get(&key).cloned();
        found.ok_or_else(|| Error::UnknownProgram { key: key.to_string() })
    }

    /// Compiles a program for `target` ahead of its first use. This needs no device, so it can
    /// fill the [kernel cache](crate::kernel_cache) on a machine without a GPU.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownProgram`], or those of
    /// [`KernelBuilder::compile`](crate::KernelBuilder::compile).
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. Once started, it finishes even if the future is dropped.
    pub async fn compile(&self, key: Key, target: Target) -> Result<()> {
        let inner = Arc::clone(&self.0);
        let registered = self.find(key)?;
        let toolchain =
            (target != Target::Host).then(|| crate::kernel::toolchain_for(target)).transpose()?;
        offload::run_task(async move { inner.compile(&registered, toolchain).await.map(drop) })
            .await
    }

    /// Returns a program, ready to run on `device`. The first call compiles and loads the program
    /// on a helper thread, and concurrent calls wait for that result. On CUDA, loading stalls all
    /// launches until running kernels end.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownProgram`], [`Error::Unsupported`] for a device that cannot load code, or the
    /// errors of loading and launching a [`Kernel`](crate::Kernel).
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. Once started, it finishes even if the future is dropped.
    pub async fn load(&self, key: Key, device: &Device) -> Result<Executable> {
        let registered = self.find(key)?;
        let toolchain = device.toolchain();
        if toolchain.is_none() {
            device.target()?;
        }
        let inner = Arc::clone(&self.0);
        let owner = Arc::clone(&registered);
        let on = device.clone();
        let load = async move {
            let kernels = code::load(&inner.compile(&owner, toolchain).await?, &on).await?;
            let program = owner.program.clone();
            let plan = Arc::clone(owner.plan());
            Executable::new(program, plan, kernels, on, Arc::clone(&inner.graphs))
        };
        let (executable, is_new) = registered.loads.get_or_spawn(device.clone(), load).await?;
        self.0.hits.fetch_add((!is_new).into(), Relaxed);
        Ok(executable)
    }

    /// [Loads](Self::load) a program on the device of its outputs, and [runs](Executable::run) it.
    /// The future waits for [room](crate::Stream::ready) in the queue. It resolves to the run's
    /// completion as soon as the run is queued.
    ///
    /// # Errors
    ///
    /// The errors of loading and of running. Wrong bindings are refused before anything is
    /// compiled.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped, nothing is queued, but a compile that
    /// has started continues. The exception is a run of more than 64 launches, which is queued in
    /// batches: the batches that are already queued still run.
    pub fn run(
        &self,
        key: Key,
        scheduler: Scheduler,
        bindings: &mut Bindings<'_>,
    ) -> impl Future<Output = Result<Completion>> {
        in_callers_context(async move {
            let device = bindings.device().cloned().map_or_else(current_device, Ok)?;
            let executable = match self.loaded(key, &device) {
                Some(executable) => executable,
                None => {
                    bindings.resolve(&self.find(key)?.program.ir, &device)?;
                    // The box keeps the future small, since every run moves it and only the first loads.
                    Box::pin(self.load(key, &device)).await?
                }
            };
            executable.run_with_room(scheduler, bindings).await
        })
    }

    fn loaded(&self, key: Key, device: &Device) -> Option<Executable> {
        let loaded = self.0.programs.read().get(&key)?.loads.get(device)?;
        self.0.hits.fetch_add(1, Relaxed);
        Some(loaded)
    }
}

impl Registered {
    /// Returns the program's plan. The first call computes the plan, which blocks the calling
    /// thread.
    fn plan(&self) -> &Arc<Plan> {
        self.plan.get_or_init(|| Arc::new(Plan::new(&self.program.ir)))
    }
}

impl Inner {
    async fn compile(
        &self,
        registered: &Arc<Registered>,
        toolchain: Option<Arc<dyn Toolchain>>,
    ) -> Result<Arc<[Artifact]>> {
        let target = toolchain.as_ref().map(|it| [it.language().to_owned(), it.target()]);
        let owner = Arc::clone(registered);
        let planned = Arc::clone(registered);
        let compile = async move {
            let plan = offload::LOOKUPS.run(move || Ok(Arc::clone(planned.plan()))).await?;
            code::compile(&owner.program.ir, &plan, toolchain.as_ref()).await
        };
        let (artifacts, is_new) = registered.compiled.get_or_spawn(target, compile).await?;
        if is_new { &self.compiles } else { &self.hits }.fetch_add(1, Relaxed);
        Ok(artifacts)
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Compiler").field(&self.stats()).finish()
    }
}
