//! What all the blocks of a launch share.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use super::footprint::Recorder;
use super::words;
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

/// A kernel with its shape and its arguments.
pub struct Launch<'a> {
    pub(super) kernel: &'a Kernel,
    pub(super) shape: Shape,
    /// How many instructions the warps of one block may execute in total.
    pub(super) budget: u64,
    pub(super) print: &'a (dyn Fn(&[u8]) + Sync),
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
    /// `arguments` must have the sizes of the kernel's parameters. `budget` is how many
    /// instructions the warps of one block may execute in total. `print` gets the output of each
    /// `printf`.
    pub fn new<'b>(
        kernel: &'a Kernel,
        shape: Shape,
        arguments: impl IntoIterator<Item = Argument<'b>>,
        budget: u64,
        print: &'a (dyn Fn(&[u8]) + Sync),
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
        }));

        let arguments = Regions::new(regions, first_origin);
        let global = Global([&kernel.module.decoded.regions, &arguments]);
        for (word, origin) in parameters.iter_mut().filter(|it| it.1 == Origin::NONE) {
            *origin = global.origin_of(*word);
        }
        let parameter_bytes = parameter_bytes as u64;
        Self {
            kernel,
            shape,
            budget,
            print,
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

    pub(super) fn blocks(&self) -> u64 {
        self.shape.grid.into_iter().map(u64::from).product()
    }

    pub(super) fn threads(&self) -> usize {
        self.shape.block.into_iter().product::<u32>() as usize
    }

    /// Where an instruction came from, for a report.
    pub(super) fn describe(&self, at: usize) -> String {
        self.kernel.module.describe(at)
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
