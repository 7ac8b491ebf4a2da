//! The settings of the devices that run on the host's threads.

use std::sync::{Arc, LazyLock};

#[cfg(feature = "emulator")]
use gpu_futures_ptx::{Check, CheckLevel};

use super::Device;
use crate::backend::HostBody;
use crate::backend::cpu::Cpu;
#[cfg(feature = "programs")]
use crate::backend::cpu::fused::Routine;
#[cfg(feature = "emulator")]
use crate::backend::emulator::Emulator;
use crate::backend::fused::FusedLoop;
use crate::backend::host::workers::Workers;
use crate::error::{Error, Result};

impl Device {
    /// Converts a fused loop to a CPU body, which any device that runs on the host can load.
    #[cfg(feature = "programs")]
    pub(crate) fn host_body(&self, fused: &FusedLoop) -> HostBody {
        static SHARED: LazyLock<Arc<Workers>> = LazyLock::new(Arc::default);
        let workers = self.backend::<Cpu>().map_or(&*SHARED, |cpu| &cpu.workers);
        Routine::new(fused).into_body(Arc::clone(workers))
    }

    /// Sets how many threads share a CPU device's built-in work: fills, copies and
    /// operations. The default is one per core. Results do not depend on the count.
    ///
    /// On the emulator, this sets how many threads share the blocks of each launch. With one thread
    /// the blocks run in order, so atomics give the same results every time.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless `count` is within `1..=1024`, and [`Error::Unsupported`] on any
    /// other device.
    pub fn set_workers(&self, count: usize) -> Result<()> {
        #[cfg(feature = "emulator")]
        if let Some(emulator) = self.backend::<Emulator>() {
            return emulator.machine.workers.set(count);
        }
        let other = || Error::unsupported(format!("a worker count: {self} is not a CPU device"));
        self.backend::<Cpu>().ok_or_else(other)?.workers.set(count)
    }

    /// Sets how many instructions each block of a kernel may execute on this emulator device. The
    /// budget applies to launches that start running after this call. An instruction that a warp
    /// executes together counts once. A launch that exceeds the budget fails with [`Error::Fault`].
    /// The default is 2²⁸.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for 0, and [`Error::Unsupported`] on any other device.
    #[cfg(feature = "emulator")]
    pub fn set_instruction_budget(&self, instructions: u64) -> Result<()> {
        self.emulator("an instruction budget")?.machine.set_budget(instructions)
    }

    /// Sets what happens when a check of this emulator device finds its mistake. The level applies to work
    /// that starts running after this call. By default [`Check::WarpSynchronous`] warns,
    /// [`Check::SkippedBarriers`] is off, and the others fail the work with [`Error::Fault`].
    ///
    /// ```
    /// use gpu_futures::{Check, CheckLevel, Device};
    ///
    /// let device = Device::open("emulator:2")?;
    /// device.set_check(Check::WarpSynchronous, CheckLevel::Deny)?;
    /// device.set_check(Check::Unwritten, CheckLevel::Allow)?;
    /// # Ok::<(), gpu_futures::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] on any other device.
    #[cfg(feature = "emulator")]
    pub fn set_check(&self, check: Check, level: CheckLevel) -> Result<()> {
        self.emulator("checks of kernels")?.machine.checks.lock().set(check, level);
        Ok(())
    }

    #[cfg(feature = "emulator")]
    fn emulator(&self, setting: &str) -> Result<&Emulator> {
        let other = || Error::unsupported(format!("{setting}: {self} is not an emulator"));
        self.backend::<Emulator>().ok_or_else(other)
    }
}
