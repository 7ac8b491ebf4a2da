//! A generator whose position is on the device.

use std::ops::{Range, RangeBounds};

use super::Generator;
use super::distribution::{integers_in, normal, uniform};
use crate::backend::{Distribution, Scalar, Work};
use crate::capture;
use crate::completion::Completion;
use crate::current::in_callers_context;
use crate::device::Device;
use crate::element::Element;
use crate::error::Result;
use crate::memory::{Buffer, ViewMut, Writable};
use crate::number::{Float, Integer};

/// A [`Generator`] whose state is in a device's memory, and advances when a fill runs rather than
/// when the fill is queued. It gives the same numbers as a `Generator`, but a
/// [`Graph`](crate::Graph) that has captured its fills needs no update before each launch.
///
/// ```
/// # use gpu_futures::{Buffer, Device, DeviceGenerator, Generator, Result, Stream};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let (mut noise, mut expected) = (Buffer::<f32>::zeros(8)?, Buffer::zeros(8)?);
/// let mut on_host = Generator::new(7);
/// let mut on_device = DeviceGenerator::new(&on_host)?;
/// let stream = Stream::new(&Device::best()?)?;
/// let graph = stream.capture(|| on_device.uniform(&mut noise, 0.0..1.0).map(drop))?;
/// for _ in 0..3 {
///     graph.launch()?;
///     on_host.uniform(&mut expected, 0.0..1.0)?;
///     assert_eq!(noise.to_vec().await?, expected.to_vec().await?);
/// }
/// assert_eq!(on_device.to_generator().await?, on_host);
/// # Ok(()) }
/// ```
///
/// Uses of the generator are ordered like uses of a buffer, so its fills run one at a time, on
/// whichever streams they are queued. After a fill has failed, later fills fail too, until
/// [`set`](Self::set) is called.
#[derive(Debug)]
pub struct DeviceGenerator {
    /// The generator's state, in the layout that [`Work::RandomFrom`] describes.
    state: Buffer<u64>,
}

impl DeviceGenerator {
    /// Copies `start` to the device, on the current stream. During a capture the copy is queued,
    /// not recorded.
    pub fn new(start: &Generator) -> Result<Self> {
        capture::suspended(|| {
            let mut this = Self { state: Buffer::zeros(3)? };
            this.set(start).map(|_| this)
        })
    }

    /// The device that holds the generator's state. The generator can fill only this device's
    /// buffers.
    pub fn device(&self) -> &Device {
        self.state.device()
    }

    /// Queues a write that gives this generator the seed and the position of `to`. The change also
    /// affects graphs that have captured this generator.
    pub fn set(&mut self, to: &Generator) -> Result<Completion> {
        let state = self.state.as_view_mut();
        let words = [to.seed(), to.position(), 0];
        let fills: [_; 3] = std::array::from_fn(|index| Work::Fill {
            to: state.region().narrow(index, 1),
            value: Scalar::new(words[index]),
        });
        let stream = state.device().current_stream();
        // SAFETY: the state is borrowed mutably, and each value has the state's element type.
        unsafe { stream.submit_all("fill", size_of_val(&words), &fills, &[state.write()]) }
    }

    /// Returns a host generator with the seed and the position after the fills queued so far. Use
    /// it to save the state, or to continue the sequence.
    pub fn to_generator(&self) -> impl Future<Output = Result<Generator>> {
        in_callers_context(async move {
            let state = self.state.to_vec().await?;
            let mut generator = Generator::new(state[0]);
            generator.set_position(state[1]);
            Ok(generator)
        })
    }

    /// See [`Generator::uniform`].
    pub fn uniform<T: Float>(
        &mut self,
        to: &mut impl Writable<Element = T>,
        range: Range<T>,
    ) -> Result<Completion> {
        self.draw(to.as_view_mut(), uniform(range.start, range.end))
    }

    /// See [`Generator::normal`].
    pub fn normal<T: Float>(
        &mut self,
        to: &mut impl Writable<Element = T>,
        mean: T,
        std: T,
    ) -> Result<Completion> {
        self.draw(to.as_view_mut(), normal(mean, std))
    }

    /// See [`Generator::integers`].
    pub fn integers<T: Integer>(
        &mut self,
        to: &mut impl Writable<Element = T>,
        range: impl RangeBounds<T>,
    ) -> Result<Completion> {
        self.draw(to.as_view_mut(), integers_in(range)?)
    }

    fn draw<T: Element>(
        &mut self,
        to: ViewMut<'_, T>,
        distribution: Distribution,
    ) -> Result<Completion> {
        self.device().check_same(to.device(), "the buffer of a `DeviceGenerator`'s fill")?;
        let state = self.state.as_view_mut();
        let work = Work::RandomFrom { to: to.region(), generator: state.region(), distribution };
        work.check()?;
        // SAFETY: the work is checked, and both of its regions are borrowed mutably.
        unsafe { to.device().current_stream().submit(&work, &[to.write(), state.update()]) }
    }
}
