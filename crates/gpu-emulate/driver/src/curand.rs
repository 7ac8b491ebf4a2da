//! cuRAND's pseudorandom generators. The distributions are cuRAND's, but the numbers are not.

use std::f64::consts::TAU;

use crate::code::{Code, Result, require};
use crate::report::unsupported;
use crate::stream::op::{Op, footprint};
use crate::world::{Handle, Locked};

const NOT_INITIALIZED: Code = 101;
const TYPE_ERROR: Code = 103;
const LENGTH_NOT_MULTIPLE: Code = 105;
const LAUNCH_FAILURE: Code = 201;
pub const INTERNAL_ERROR: Code = 999;

#[derive(Clone, Copy, Default)]
pub struct Generator {
    stream: Handle,
    seed: u64,
    /// The position that the generator starts at, and goes back to when its seed is set.
    offset: u64,
    position: u64,
}

/// The random bits of one position of one seed's sequence.
#[derive(Clone, Copy)]
struct Draw(u64);

impl Draw {
    /// Applies one step of SplitMix64.
    fn mixed(self) -> Self {
        let bits = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(bits ^ bits >> 31)
    }

    /// Returns a number above 0 and up to 1, as cuRAND does.
    fn uniform(self) -> f64 {
        ((self.0 >> 11) + 1) as f64 / (1u64 << 53) as f64
    }

    fn normal(self, mean: f64, deviation: f64) -> f64 {
        let radius = (-2.0 * self.uniform().ln()).sqrt();
        mean + deviation * radius * (TAU * self.mixed().uniform()).cos()
    }
}

impl Locked {
    fn generator(&mut self, handle: Handle) -> Result<&mut Generator> {
        self.generators.get(handle).or(Err(NOT_INITIALIZED))
    }

    fn generate<T>(
        &mut self,
        handle: Handle,
        out: usize,
        len: usize,
        value: impl Fn(Draw) -> T + Send + Sync + 'static,
    ) -> Result {
        let generator = self.generator(handle)?;
        let Generator { stream, seed, position, .. } = *generator;
        generator.position = position.wrapping_add(len as u64);
        let first = Draw(seed).mixed().0.wrapping_add(position);
        let end = out.saturating_add(len.saturating_mul(size_of::<T>()));
        let fill = Op::access(footprint(None, Some(out..end)), move || {
            for index in 0..len {
                let draw = Draw(first.wrapping_add(index as u64)).mixed();
                unsafe { (out as *mut T).add(index).write_unaligned(value(draw)) };
            }
        });
        self.launch(stream, &[fill]).or(Err(LAUNCH_FAILURE))
    }
}

/// Exports the distributions of one floating-point type.
macro_rules! distributions {
    ($($type:ty: $uniform:ident, $normal:ident, $log_normal:ident;)*) => {$(export! {
        fn $uniform(world, generator: Handle, out: usize, len: usize) {
            world.generate(generator, out, len, |draw| draw.uniform() as $type)?;
        }

        fn $normal(world, generator: Handle, out: usize, len: usize, mean: $type, deviation: $type) {
            require(len.is_multiple_of(2), LENGTH_NOT_MULTIPLE)?;
            world.generate(generator, out, len, move |draw| draw.normal(mean.into(), deviation.into()) as $type)?;
        }

        fn $log_normal(world, generator: Handle, out: usize, len: usize, mean: $type, deviation: $type) {
            require(len.is_multiple_of(2), LENGTH_NOT_MULTIPLE)?;
            let value = move |draw: Draw| draw.normal(mean.into(), deviation.into()).exp() as $type;
            world.generate(generator, out, len, value)?;
        }
    })*};
}

distributions! {
    f32: curandGenerateUniform, curandGenerateNormal, curandGenerateLogNormal;
    f64: curandGenerateUniformDouble, curandGenerateNormalDouble, curandGenerateLogNormalDouble;
}

export! {
    fn curandCreateGenerator(world, out: *mut Handle, kind: u32) {
        let pseudorandom = 100..200;
        if !pseudorandom.contains(&kind) {
            unsupported("quasirandom numbers");
            return Err(TYPE_ERROR);
        }
        *out = world.generators.add(Generator::default());
    }

    fn curandDestroyGenerator(world, generator: Handle) {
        world.generators.remove(generator).or(Err(NOT_INITIALIZED))?;
    }

    fn curandSetStream(world, generator: Handle, stream: Handle) {
        world.generator(generator)?.stream = stream;
    }

    fn curandSetPseudoRandomGeneratorSeed(world, generator: Handle, seed: u64) {
        let generator = world.generator(generator)?;
        (generator.seed, generator.position) = (seed, generator.offset);
    }

    fn curandSetGeneratorOffset(world, generator: Handle, offset: u64) {
        let generator = world.generator(generator)?;
        (generator.offset, generator.position) = (offset, offset);
    }

    fn curandGenerate(world, generator: Handle, out: usize, len: usize) {
        world.generate(generator, out, len, |draw| (draw.0 >> 32) as u32)?;
    }
}
