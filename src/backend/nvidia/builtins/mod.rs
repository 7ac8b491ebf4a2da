//! The kernels that ship with the crate, and how each kind of work becomes a launch of one of them.
//!
//! The kernels are PTX, so that they need only the driver. `scripts/build_ptx.py` generates each
//! PTX file from the `.cu` file of the same name. The emulator runs the same launches, and an AMD GPU
//! compiles the same `.cu` files.

use smallvec::SmallVec;

use super::image::ptx::Outline;
use crate::backend::{
    Arg, BinaryOp, Copy2d, CopyRange, Distribution, ElementType, LaunchConfig, Region, Sampler,
    Scalar, Work,
};
use crate::error::{Error, Result};

/// One file of built-in kernels.
pub(crate) struct File {
    pub(crate) ptx: &'static str,
    #[cfg(feature = "hip")]
    text: &'static str,
}

macro_rules! file {
    ($name:literal) => {
        File {
            ptx: include_str!(concat!($name, ".ptx")),
            #[cfg(feature = "hip")]
            text: include_str!(concat!($name, ".cu")),
        }
    };
}

pub(crate) const FILES: &[File] = &[
    file!("memory"),
    #[cfg(feature = "ops")]
    file!("random"),
    #[cfg(feature = "ops")]
    file!("arithmetic"),
];

#[cfg(feature = "hip")]
impl File {
    pub(crate) fn source(&self) -> crate::backend::Source {
        let headers = [
            ("common.cuh", include_str!("common.cuh")),
            ("floats.cuh", include_str!("floats.cuh")),
        ];
        crate::backend::Source {
            text: self.text.to_owned(),
            headers: headers.map(|(name, text)| (name.to_owned(), text.to_owned())).into(),
            // AMD's compiler would fuse even `__fmul_rn` and `__fadd_rn`.
            options: vec!["--fmad=false".to_owned()],
            ..Default::default()
        }
    }
}

/// Returns the PTX of each of [`FILES`].
pub(crate) fn ptx() -> Vec<&'static [u8]> {
    FILES.iter().map(|file| file.ptx.as_bytes()).collect()
}

/// The threads in each block of a built-in kernel.
const BLOCK: usize = 256;

/// The kernels for one operation. Most families have one kernel per element type.
#[derive(Clone, Copy, Debug)]
enum Family {
    Fill,
    Copy,
    Elementwise,
    Sum,
    Uniform,
    Normal,
    Integers,
    Rows,
    Ranges,
}

/// The name of each family, in the order of [`Family`].
const FAMILIES: [&str; 9] =
    ["fill", "copy", "elementwise", "sum", "uniform", "normal", "integers", "rows", "ranges"];

/// The loaded built-in kernels. `K` is the back end's type for a loaded kernel.
pub(crate) struct Builtins<K> {
    /// The kernels, indexed by family and element type. A kernel whose name has no type suffix is
    /// stored under `u8`.
    kernels: [[Option<K>; ElementType::SCALARS.len()]; FAMILIES.len()],
    /// The maximum number of blocks in a launch, which is enough to keep the device busy. The
    /// kernels cover larger inputs with grid-stride loops.
    most_blocks: usize,
}

pub(crate) struct BuiltinLaunch<'a, K> {
    pub(crate) kernel: &'a K,
    pub(crate) config: LaunchConfig,
    pub(crate) args: SmallVec<[Arg; 9]>,
}

impl<K> Builtins<K> {
    /// Loads all built-in kernels from `images`, which has one for each of [`FILES`]. `load` loads one, and `find` looks up a kernel in the
    /// loaded module.
    pub(crate) fn load<M>(
        multiprocessors: u32,
        images: &[&[u8]],
        load: impl Fn(&[u8]) -> Result<M>,
        find: impl Fn(&M, &str) -> Result<K>,
    ) -> Result<Self> {
        let mut builtins =
            Self { kernels: Default::default(), most_blocks: multiprocessors as usize * 32 };
        for (file, image) in FILES.iter().zip(images) {
            let module = load(image)?;
            for name in Outline::scan(file.ptx).kernels.into_keys() {
                let (family, element) = name.split_once('_').unwrap_or((name, "u8"));
                let family = FAMILIES.iter().position(|known| *known == family);
                let element =
                    ElementType::SCALARS.iter().position(|known| known.to_string() == element);
                let (family, element) = family.zip(element).expect("a known family and type");
                builtins.kernels[family][element] = Some(find(&module, name)?);
            }
        }
        Ok(builtins)
    }

    /// Returns the launch of a built-in kernel that does `work`. Returns `None` for a user's
    /// launch, foreign work, a matrix product, and a copy that the driver can do.
    pub(crate) fn lower(&self, work: &Work<'_>) -> Result<Option<BuiltinLaunch<'_, K>>> {
        let launch = match *work {
            Work::Fill { to, value } => self.fill(to, value),
            // These copies use a kernel, because the driver does a host-to-host copy synchronously,
            // after waiting for the stream, and because a graph cannot contain an empty copy.
            Work::Copy { to, from } if (to.on_host && from.on_host) || to.len == 0 => {
                let pointers = [Arg::Write(to), Arg::Read(from)];
                let bytes = to.byte_len() as u64;
                self.launch(Family::Copy, ElementType::U8, self.over_packs(to), pointers, &[bytes])
            }
            Work::Random { to, seed, position, distribution } => {
                self.random(to, Arg::Null, [seed, position], &distribution)
            }
            Work::RandomFrom { to, generator, distribution } => {
                self.random(to, Arg::Write(generator), [0; 2], &distribution)
            }
            Work::Binary { op, to, left, right } => {
                self.elementwise(op, to, left, Arg::Read(right), 0)
            }
            Work::Scale { to, from, factor } => {
                self.elementwise(BinaryOp::Multiply, to, from, Arg::Null, factor.word())
            }
            Work::Sum { to, from } => {
                // Each block makes one partial sum, which for integers takes two elements.
                let sums = if from.element.is_float() { to.len } else { to.len / 2 };
                let config = LaunchConfig::for_len(sums * BLOCK);
                let pointers = [Arg::Write(to), Arg::Read(from)];
                self.launch(Family::Sum, from.element, config, pointers, &[from.len as u64])
            }
            Work::Copy2d { to, from, shape: Copy2d { rows, columns, to_pitch, from_pitch } } => {
                let [width, to_pitch, from_pitch] =
                    [columns, to_pitch, from_pitch].map(|count| count * to.element.size());
                let words = [rows, width, to_pitch, from_pitch].map(|count| count as u64);
                let config = self.striding((rows * width).div_ceil(16));
                let pointers = [Arg::Write(to), Arg::Read(from)];
                self.launch(Family::Rows, ElementType::U8, config, pointers, &words)
            }
            Work::CopyRanges { to, from, ref ranges } => self.ranges(to, from, ranges),
            Work::Copy { .. } | Work::Gemm { .. } | Work::Launch { .. } | Work::Foreign { .. } => {
                return Ok(None);
            }
        };
        launch.map(Some)
    }

    fn fill(&self, to: Region, value: Scalar) -> Result<BuiltinLaunch<'_, K>> {
        let pattern = std::array::from_fn(|index| value.bytes()[index % value.bytes().len()]);
        let words = [to.byte_len() as u64, u64::from_le_bytes(pattern)];
        self.launch(Family::Fill, ElementType::U8, self.over_packs(to), [Arg::Write(to)], &words)
    }

    /// The kernel takes its seed and position from `generator`, unless that is null.
    fn random(
        &self,
        to: Region,
        generator: Arg,
        [seed, position]: [u64; 2],
        distribution: &Distribution,
    ) -> Result<BuiltinLaunch<'_, K>> {
        let (family, parameters) = parameters(Sampler::new(distribution, to.element)?);
        let words = [&[to.len as u64, seed, position][..], &parameters].concat();
        let config = self.striding(Sampler::blocks(&to));
        let pointers = [Arg::Write(to), generator];
        self.launch(family, signless(to.element), config, pointers, &words)
    }

    /// Copies all the ranges in one launch. A separate driver call would cost 4 µs for each range.
    fn ranges(&self, to: Region, from: Region, all: &[CopyRange]) -> Result<BuiltinLaunch<'_, K>> {
        let size = to.element.size();
        let mut table = [[0u64; 3]; CopyRange::MAX_COUNT];
        for (row, range) in table.iter_mut().zip(all) {
            *row = [range.to, range.from, range.len].map(|count| (count * size) as u64);
        }
        let longest = all.iter().map(|range| range.len * size).max().unwrap_or(0);
        let mut config = self.striding(longest.div_ceil(16));
        config.grid =
            [config.grid[0].min(self.most_blocks.div_ceil(all.len()) as u32), all.len() as u32, 1];
        let table = Arg::Bytes(bytemuck::cast_slice(table.as_flattened()).into());
        let args = [Arg::Write(to), Arg::Read(from), table];
        self.launch(Family::Ranges, ElementType::U8, config, args, &[])
    }

    fn elementwise(
        &self,
        op: BinaryOp,
        to: Region,
        left: Region,
        right: Arg,
        repeated: u64,
    ) -> Result<BuiltinLaunch<'_, K>> {
        let multiplies = match op {
            BinaryOp::Add => 0,
            BinaryOp::Multiply => 1,
        };
        let element = signless(to.element);
        let config = self.over_packs(to);
        let pointers = [Arg::Write(to), Arg::Read(left), right];
        let words = [to.len as u64, multiplies, repeated];
        self.launch(Family::Elementwise, element, config, pointers, &words)
    }

    /// A built-in kernel takes its pointers, and then numbers that are all 64 bits wide.
    fn launch<const N: usize>(
        &self,
        family: Family,
        element: ElementType,
        config: LaunchConfig,
        pointers: [Arg; N],
        words: &[u64],
    ) -> Result<BuiltinLaunch<'_, K>> {
        let missing = || Error::unsupported(format!("{} of {element}", FAMILIES[family as usize]));
        let column = ElementType::SCALARS.iter().position(|&known| known == element);
        let kernel = column.and_then(|column| self.kernels[family as usize][column].as_ref());
        let kernel = kernel.ok_or_else(missing)?;
        let words = words.iter().map(|&word| Arg::Scalar(Scalar::new(word)));
        Ok(BuiltinLaunch { kernel, config, args: pointers.into_iter().chain(words).collect() })
    }

    /// Returns the launch shape for a kernel that covers `items` with a grid-stride loop.
    fn striding(&self, items: usize) -> LaunchConfig {
        LaunchConfig::for_len(items.min(self.most_blocks * BLOCK))
    }

    /// Returns the launch shape for a kernel whose threads process `to` in packs of 16 bytes.
    fn over_packs(&self, to: Region) -> LaunchConfig {
        self.striding(to.byte_len().div_ceil(16))
    }
}

/// The family of kernels that implements `sampler`, and their trailing parameters.
fn parameters(sampler: Sampler) -> (Family, Vec<u64>) {
    match sampler {
        Sampler::Uniform { offset, span, scale, top } => {
            (Family::Uniform, [offset, span, scale, top].map(f64::to_bits).into())
        }
        Sampler::Normal { mean, std, limit } => {
            (Family::Normal, [mean, std, limit].map(f64::to_bits).into())
        }
        Sampler::Integers { low, range, threshold } => {
            (Family::Integers, vec![low, range, threshold])
        }
    }
}

/// Maps a signed integer type to the unsigned type of the same size. Wrapping arithmetic is the
/// same for both, so they share a kernel.
fn signless(element: ElementType) -> ElementType {
    match element {
        ElementType::I8 => ElementType::U8,
        ElementType::I16 => ElementType::U16,
        ElementType::I32 => ElementType::U32,
        ElementType::I64 => ElementType::U64,
        other => other,
    }
}
