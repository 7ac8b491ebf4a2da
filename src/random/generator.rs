//! A generator whose position is on the host.

use std::convert::Infallible;
use std::fmt;
use std::ops::{Range, RangeBounds};

use half::{bf16, f16};
use rand::rngs::SysRng;
use rand::{SeedableRng, TryRng};

use super::distribution::{integers, integers_in, normal, uniform};
use crate::backend::{Distribution, ElementType, Sampler, Scalar, Work};
use crate::capture::{self, SharedPosition};
use crate::completion::Completion;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::memory::{ViewMut, Writable};
use crate::number::{Float, Integer};
use crate::util::philox::Philox;

/// A seed and a position in its Philox4x32-10 sequence, from which buffers are filled.
///
/// An element's value depends only on the seed, the position and the element's index, on any
/// device. Integers and uniform floats are the same bit for bit on all devices, and normally
/// distributed floats agree within a tolerance. The generator is not suitable for cryptography.
///
/// Each fill is queued at the call, on the current stream of the buffer's device, and advances the
/// position past the blocks that it uses. A fill that returns an error does not advance the
/// position.
///
/// ```
/// # use gpu_futures::{Buffer, Generator, Result};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let mut dice = Buffer::<u8>::zeros(100)?;
/// Generator::new(7).integers(&mut dice, 1..=6)?;
/// assert!(dice.to_vec().await?.iter().all(|roll| (1..=6).contains(roll)));
/// # Ok(()) }
/// ```
///
/// A captured fill instead advances the position at each launch of its graph, and so gives fresh
/// numbers: `n` launches give exactly what `n` fills would.
///
/// The generator is also a [`rand::Rng`] on the host. Each such call consumes whole blocks of the
/// sequence.
pub struct Generator {
    seed: u64,
    position: Position,
}

enum Position {
    Own(u64),
    /// The position is shared with the graphs that have captured a fill, whose launches advance it.
    Shared(SharedPosition),
}

impl Generator {
    /// Returns a generator at the start of the sequence of `seed`. The sequences of different seeds
    /// are independent, even for adjacent seeds such as 1 and 2.
    pub const fn new(seed: u64) -> Self {
        Self { seed, position: Position::Own(0) }
    }

    /// Returns a generator with a random seed from the operating system.
    ///
    /// # Errors
    ///
    /// [`Error::Foreign`] if the system has no randomness to give.
    pub fn from_system() -> Result<Self> {
        Self::try_from_rng(&mut SysRng).map_err(|error| Error::Foreign {
            message: format!("no seed from the system: {error}"),
        })
    }

    /// The seed. With the [`position`](Self::position), it is the generator's whole state.
    pub const fn seed(&self) -> u64 {
        self.seed
    }

    /// How many blocks have been used, modulo 2⁶⁴. A block gives four elements, or two 64-bit
    /// elements.
    pub fn position(&self) -> u64 {
        match &self.position {
            Position::Own(position) => *position,
            Position::Shared(position) => position.get(),
        }
    }

    /// Goes back to a saved position, or skips ahead. Graphs that have captured a fill of this
    /// generator also continue from the new position.
    pub fn set_position(&mut self, position: u64) {
        match &mut self.position {
            Position::Own(own) => *own = position,
            Position::Shared(shared) => shared.set(position),
        }
    }

    /// Queues a fill with floats spread evenly over `range`, whose end is never drawn.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the range is empty or not finite.
    pub fn uniform<T: Float>(
        &mut self,
        to: &mut impl Writable<Element = T>,
        range: Range<T>,
    ) -> Result<Completion> {
        self.draw(to.as_view_mut(), uniform(range.start, range.end))
    }

    /// Queues a fill with normally distributed floats. A value that is too large for the type
    /// becomes the type's largest finite value.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `std` is negative, or if it or `mean` is not finite.
    pub fn normal<T: Float>(
        &mut self,
        to: &mut impl Writable<Element = T>,
        mean: T,
        std: T,
    ) -> Result<Completion> {
        self.draw(to.as_view_mut(), normal(mean, std))
    }

    /// Queues a fill with integers from `range`, such as `0..10`, `1..=6` or `..`. All values are
    /// exactly equally likely.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the range is empty.
    pub fn integers<T: Integer>(
        &mut self,
        to: &mut impl Writable<Element = T>,
        range: impl RangeBounds<T>,
    ) -> Result<Completion> {
        self.draw(to.as_view_mut(), integers_in(range)?)
    }

    /// Queues a fill for benchmarks, in which no value is zero and no value overflows when squared
    /// as a float. Integers are in `1..=MAX`, floats are in `0.0625..1.0`, and a `bool` is `true`.
    /// A structure is filled with non-zero bytes.
    pub fn fill_nonzero<T: Element>(
        &mut self,
        to: &mut impl Writable<Element = T>,
    ) -> Result<Completion> {
        const LEAST: f32 = 0.0625;
        let to = to.as_view_mut();
        let distribution = match T::TYPE {
            ElementType::Bool => {
                let work = Work::Fill { to: to.region(), value: Scalar::new(true) };
                return self.submit(to, |_| work);
            }
            ElementType::Structure { .. } => {
                return self.draw(ViewMut(to.0.cast::<u8>()?), integers(1, u8::MAX));
            }
            ElementType::I8 => integers(1, i8::MAX),
            ElementType::U8 => integers(1, u8::MAX),
            ElementType::I16 => integers(1, i16::MAX),
            ElementType::U16 => integers(1, u16::MAX),
            ElementType::I32 => integers(1, i32::MAX),
            ElementType::U32 => integers(1, u32::MAX),
            ElementType::I64 => integers(1, i64::MAX),
            ElementType::U64 => integers(1, u64::MAX),
            ElementType::F16 => uniform(f16::from_f32(LEAST), f16::ONE),
            ElementType::Bf16 => uniform(bf16::from_f32(LEAST), bf16::ONE),
            ElementType::F32 => uniform(LEAST, 1.0),
            ElementType::F64 => uniform(f64::from(LEAST), 1.0),
        };
        self.draw(to, distribution)
    }

    fn draw<T: Element>(
        &mut self,
        to: ViewMut<'_, T>,
        distribution: Distribution,
    ) -> Result<Completion> {
        let seed = self.seed;
        let region = to.region();
        self.submit(to, |position| Work::Random { to: region, seed, position, distribution })
    }

    /// Queues or records the fill that `work` returns for a given position. The fill must touch
    /// only `to`.
    fn submit<T: Element>(
        &mut self,
        to: ViewMut<'_, T>,
        work: impl FnOnce(u64) -> Work<'static>,
    ) -> Result<Completion> {
        let blocks = Sampler::blocks(&to.region()) as u64;
        let submit = |position| {
            let work = work(position);
            work.check()?;
            // SAFETY: the work is checked, and its one region is borrowed mutably.
            unsafe { to.device().current_stream().submit(&work, &[to.write()]) }
        };
        if capture::is_active() {
            return capture::with_random_fill(self.share_position(), blocks, || submit(0));
        }
        let start = self.take(blocks);
        submit(start).inspect_err(|_| match &mut self.position {
            Position::Own(position) => *position = start,
            Position::Shared(position) => position.give_back(start, blocks),
        })
    }

    /// Takes the next `blocks` blocks of the sequence, and returns the position of the first.
    fn take(&mut self, blocks: u64) -> u64 {
        match &mut self.position {
            Position::Own(position) => std::mem::replace(position, position.wrapping_add(blocks)),
            Position::Shared(position) => position.take(blocks),
        }
    }

    fn share_position(&mut self) -> SharedPosition {
        let shared = match &self.position {
            Position::Own(position) => SharedPosition::new(*position),
            Position::Shared(position) => position.clone(),
        };
        self.position = Position::Shared(shared.clone());
        shared
    }
}

impl Clone for Generator {
    /// The clone draws the same numbers as the original, and no graph moves its position.
    fn clone(&self) -> Self {
        Self { seed: self.seed, position: Position::Own(self.position()) }
    }
}

impl PartialEq for Generator {
    fn eq(&self, other: &Self) -> bool {
        (self.seed, self.position()) == (other.seed, other.position())
    }
}

impl Eq for Generator {}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Generator");
        fields.field("seed", &self.seed).field("position", &self.position()).finish()
    }
}

impl SeedableRng for Generator {
    /// The seed in little-endian order.
    type Seed = [u8; 8];

    fn from_seed(seed: Self::Seed) -> Self {
        Self::new(u64::from_le_bytes(seed))
    }

    /// The same as [`new`](Self::new): Philox needs no scrambling of its seed.
    fn seed_from_u64(seed: u64) -> Self {
        Self::new(seed)
    }
}

impl TryRng for Generator {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        self.try_next_u64().map(|words| words as u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        let mut bytes = [0; 8];
        self.try_fill_bytes(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        let philox = Philox::new(self.seed);
        for bytes in bytes.chunks_mut(16) {
            let block = philox.block(self.take(1), 0).map(u32::to_le_bytes);
            bytes.copy_from_slice(&block.as_flattened()[..bytes.len()]);
        }
        Ok(())
    }
}
