//! Many compiles at once, with a toolchain that waits for the test.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, RwLock};

use futures::future::try_join_all;
use gpu_futures::backend::{
    Backend, Function, ImageLoader, LaunchLimits, LoadedModule, Loader, Progress, Queue,
    QueueOptions, Source, Toolchain,
};
use gpu_futures::{Buffer, Device, Kernel, Result, Target};

use super::calling::Calling;
use crate::support::{cpu_stream, eventually, isolated_with, poll_once};

#[derive(Clone, Default)]
struct Slow {
    /// Compiles wait while the test has locked this for writing.
    pause: Arc<RwLock<()>>,
    lookups: Arc<AtomicUsize>,
    started: Arc<AtomicUsize>,
}

// SAFETY: its queues are those of `Calling`, and it is never lost.
unsafe impl Backend for Slow {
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

impl ImageLoader for Slow {
    fn target(&self) -> Option<Target> {
        None
    }

    fn toolchain(&self) -> Arc<dyn Toolchain> {
        Arc::new(self.clone())
    }

    fn load(&self, _: &str, _: &[u8]) -> Result<Arc<dyn LoadedModule>> {
        Ok(Arc::new(AnyKernel))
    }
}

/// A module that has an empty kernel of every name.
pub struct AnyKernel;

impl LoadedModule for AnyKernel {
    fn function(&self, name: &str) -> Result<Function> {
        Ok(Function::new(name, None, LaunchLimits::default(), ()))
    }
}

impl Toolchain for Slow {
    fn language(&self) -> &str {
        "slow"
    }

    fn target(&self) -> String {
        "any".to_owned()
    }

    fn compile(&self, _: &str, source: &Source) -> Result<Vec<u8>> {
        self.started.fetch_add(1, SeqCst);
        drop(self.pause.read());
        Ok(source.text.clone().into())
    }

    fn needs(&self) -> &'static str {
        "`source`"
    }

    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        self.lookups.fetch_add(1, SeqCst);
        Ok(Some(source.text.clone().into()))
    }
}

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "only the crate's threads wait for the lock")]
async fn compiles_take_a_thread_for_each_core_and_delay_nothing_else() -> Result<()> {
    if !isolated_with(&[("GPU_FUTURES_CACHE", "off")]) {
        return Ok(());
    }
    let (slow, cores) = (Slow::default(), std::thread::available_parallelism().unwrap().get());
    let (device, count) = (Device::from_backend("slow", slow.clone())?, cores + 100);
    let load =
        async |n: usize| Kernel::builder("k").source("slow", n.to_string()).load(&device).await;
    load(0).await?;
    let (lookups, pause) = (slow.lookups.load(SeqCst), slow.pause.write().unwrap());
    let mut all = Box::pin(try_join_all((1..=count).map(load)));
    let mut is_under_way = || {
        assert!(poll_once(&mut all).is_pending());
        slow.lookups.load(SeqCst) == lookups + count && slow.started.load(SeqCst) > cores
    };
    eventually("the compiles are under way", &mut is_under_way).await;

    let copy = cpu_stream(0).scope(async { Buffer::full(1 << 22, 7u8)?.to_vec().await });
    assert!(copy.await? == [7; 1 << 22]);
    load(0).await?;
    assert_eq!(slow.started.load(SeqCst), 1 + cores);

    // A load that has started goes on without its future.
    drop((all, pause));
    eventually("all are compiled", || slow.started.load(SeqCst) == 1 + count).await;
    Ok(())
}
