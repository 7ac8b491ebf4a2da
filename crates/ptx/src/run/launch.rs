//! What all the blocks of a launch share.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::fault::{Cause, Fault, Report, Result};
use super::footprint::Recorder;
use super::races::{GlobalHistory, Layout};
use super::words;
use crate::checks::{Check, CheckLevel, Checks};
use crate::code::Instruction;
use crate::kernel::Kernel;
use crate::regions::{Global, Name, Origin, Region, Regions};

/// How many threads a launch has, and how they are grouped.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The number of blocks in each dimension.
    pub grid: [u32; 3],
    /// The number of threads in each dimension of a block.
    pub block: [u32; 3],
    /// The bytes of dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// The number of blocks in each dimension of a cluster, if the launch has clusters.
    pub cluster: Option<[u32; 3]>,
    /// Whether all blocks run at once.
    pub cooperative: bool,
}

impl Shape {
    pub(super) fn blocks(&self) -> u64 {
        self.grid.into_iter().map(u64::from).product()
    }
}

/// A value or some memory that a launch is given.
#[derive(Debug)]
pub enum Argument<'a> {
    /// A parameter that is passed by value.
    Value(&'a [u8]),
    /// A parameter that is the start of a region. A null pointer has an empty region at 0.
    Pointer(Region),
    /// Memory that the kernel may reach through an address that it finds elsewhere.
    Declared(Region),
}

/// How a launch is checked, and where its output goes.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// How many instructions the warps of one block may execute in total.
    pub budget: u64,
    /// The level of each check.
    pub checks: Checks,
    /// Gets the output of each `printf`.
    pub print: &'a (dyn Fn(&[u8]) + Sync),
    /// Gets the first warning of each check, once in the life of a [`Kernel`].
    pub warn: &'a (dyn Fn(Report) + Sync),
}

impl fmt::Debug for Settings<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("checks", &self.checks).finish_non_exhaustive()
    }
}

/// A kernel with its shape and its arguments.
pub struct Launch<'a> {
    pub(super) kernel: &'a Kernel,
    pub(super) shape: Shape,
    pub(super) settings: Settings<'a>,
    /// Whether any check needs the history of accesses.
    pub(super) looks_for_races: bool,
    pub(super) layout: Layout,
    pub(super) history: GlobalHistory,
    /// The words of parameter space.
    pub(super) parameters: Vec<(u64, Origin)>,
    pub(super) parameter_bytes: u64,
    arguments: Regions,
    /// The word of memory that the driver provides for `cooperative_groups::grid_group::sync`.
    grid_barrier: Option<Box<AtomicU64>>,
    /// The blocks add their accesses here, if the launch records them.
    pub(super) recorder: Option<Mutex<Recorder>>,
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("shape", &self.shape).finish_non_exhaustive()
    }
}

impl<'a> Launch<'a> {
    /// `arguments` must have the sizes of the kernel's parameters.
    pub fn new<'b>(
        kernel: &'a Kernel,
        shape: Shape,
        arguments: impl IntoIterator<Item = Argument<'b>>,
        settings: Settings<'a>,
    ) -> Self {
        let parameter_bytes = kernel.entry.parameters.last().map_or(0, |last| last.end);
        let mut parameters = vec![(0, Origin::NONE); parameter_bytes.div_ceil(8)];
        let first_origin = kernel.module.decoded.regions.end_of_origins();
        let mut ranges = kernel.entry.parameters.iter();
        let mut regions = Vec::new();
        let mut pass = |bytes: &[u8], origin| {
            for (at, &byte) in ranges.next().cloned().unwrap_or_default().zip(bytes) {
                let word = words::insert(parameters[at / 8].0, at as u64, 1, byte.into());
                parameters[at / 8] = (word, origin);
            }
        };
        for argument in arguments {
            match argument {
                Argument::Value(bytes) => pass(bytes, Origin::NONE),
                Argument::Pointer(region) => {
                    pass(&region.start.to_le_bytes(), Origin::new(first_origin + regions.len()));
                    regions.push(region);
                }
                Argument::Declared(region) => regions.push(region),
            }
        }
        let grid_barrier = shape.cooperative.then(Box::<AtomicU64>::default);
        regions.extend(grid_barrier.as_deref().map(|word| Region {
            name: Name::Other("the grid's barrier"),
            start: address_of(word),
            len: 8,
            is_writable: true,
            is_part: false,
            written: None,
        }));

        let arguments = Regions::new(regions, first_origin);
        let global = Global([&kernel.module.decoded.regions, &arguments]);
        for (word, origin) in parameters.iter_mut().filter(|it| it.1 == Origin::NONE) {
            *origin = global.origin_of(*word);
        }
        let parameter_bytes = parameter_bytes as u64;
        let races = [Check::Races, Check::WarpRaces, Check::WarpSynchronous, Check::AsyncCopies];
        Self {
            kernel,
            shape,
            settings,
            looks_for_races: races.into_iter().any(|check| settings.checks.is_on(check)),
            layout: Layout::new(kernel.module.decoded.code.len(), shape.blocks()),
            history: GlobalHistory::default(),
            parameters,
            parameter_bytes,
            arguments,
            grid_barrier,
            recorder: None,
        }
    }

    #[inline]
    pub(super) fn code(&self) -> &'a [Instruction] {
        &self.kernel.module.decoded.code
    }

    #[inline]
    pub(super) fn global(&self) -> Global<'_> {
        Global([&self.kernel.module.decoded.regions, &self.arguments])
    }

    /// Returns the address of the grid's barrier, which is null unless the launch is cooperative.
    pub(super) fn grid_barrier(&self) -> u64 {
        self.grid_barrier.as_deref().map_or(0, address_of)
    }

    pub(super) fn threads(&self) -> usize {
        self.shape.block.into_iter().product::<u32>() as usize
    }

    /// Where an instruction came from, for a report.
    pub(super) fn describe(&self, at: usize) -> String {
        self.kernel.module.describe(at)
    }

    /// Whether a mistake that `check` finds would be reported.
    #[inline]
    pub(super) fn wants(&self, check: Check) -> bool {
        match self.settings.checks.level(check) {
            CheckLevel::Allow => false,
            CheckLevel::Warn => self.kernel.warned.load(Relaxed) & 1 << check as u32 == 0,
            CheckLevel::Deny => true,
        }
    }

    /// Acts on a mistake that `check` has found, as its level says. The mistake is that of the thread with
    /// the index `thread` in `block`, at the instruction `at`.
    pub(super) fn raise(
        &self,
        check: Check,
        block: [u32; 3],
        (thread, at): (usize, usize),
        message: impl FnOnce() -> String,
    ) -> Result<()> {
        if !self.wants(check) {
            return Ok(());
        }
        let cause = match check {
            Check::Races | Check::WarpRaces | Check::WarpSynchronous | Check::AsyncCopies => {
                Cause::Race
            }
            Check::Unwritten => Cause::Unwritten,
            Check::WarpMasks | Check::LocalArrays | Check::SkippedBarriers => Cause::Other,
        };
        let fault = Fault { cause, thread, at, message: message(), check: Some(check) };
        if self.settings.checks.level(check) == CheckLevel::Deny {
            return Err(Box::new(fault));
        }
        let bit = 1 << check as u32;
        if self.kernel.warned.fetch_or(bit, Relaxed) & bit == 0 {
            (self.settings.warn)(self.report(block, &fault));
        }
        Ok(())
    }

    pub(super) fn report(&self, block: [u32; 3], fault: &Fault) -> Report {
        let thread = coordinates(fault.thread as u64, self.shape.block);
        let (message, place) = (&fault.message, self.describe(fault.at));
        let mut text = format!("{message}\n  in block {block:?}, thread {thread:?}, at {place}");
        text.extend(fault.check.map(|check| format!("\n  found by the check `{check}`")));
        Report { cause: fault.cause, text }
    }
}

fn address_of(word: &AtomicU64) -> u64 {
    word.as_ptr().expose_provenance() as u64
}

/// Converts the linear index of a block or a thread to coordinates. x varies fastest.
pub(super) fn coordinates(index: u64, sizes: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = sizes.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|it| it as u32)
}
