//! Values that can be changed in a graph.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::capture;
use crate::completion::Completion;
use crate::element::Element;
use crate::error::Result;
use crate::kernel::{Argument, List, Push};
use crate::memory::{Readable, Writable};
use crate::number::Number;
#[cfg(feature = "ops")]
use crate::ops;

/// A value in captured work that [`Graph::set`](crate::Graph::set) can change.
///
/// Pass `&parameter` to a launch, or to a program's `Bindings`, in place of a `T`. The work gets
/// the value that the parameter was created with, also outside a capture. The launch must be sound
/// for every value that the parameter is later set to.
///
#[cfg_attr(feature = "ops", doc = "```")]
#[cfg_attr(not(feature = "ops"), doc = "```ignore")]
/// # use gpu_futures::{Buffer, Device, Parameter, Result, Stream};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let (x, mut y) = (Buffer::full(2, 3.0f32)?, Buffer::zeros(2)?);
/// let factor = Parameter::new(1.0);
/// let graph = Stream::new(&Device::best()?)?.capture(|| factor.scale(&mut y, &x).map(drop))?;
/// graph.set(&factor, 10.0)?;
/// graph.launch()?;
/// assert_eq!(y.to_vec().await?, [30.0; 2]);
/// # Ok(()) }
/// ```
///
/// A new value must have the parameter's type:
///
/// ```compile_fail,E0308
/// # fn f(graph: gpu_futures::Graph) {
/// graph.set(&gpu_futures::Parameter::new(1u32), 2u64);
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Parameter<T> {
    pub(crate) id: u64,
    pub(crate) value: T,
}

impl<T: Element> Parameter<T> {
    /// Creates a parameter whose value in each graph is `value`, until it is set in that graph.
    /// Clones refer to the same parameter.
    pub fn new(value: T) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self { id: IDS.fetch_add(1, Relaxed), value }
    }
}

impl<T: Number> Parameter<T> {
    /// Queues a fill that sets every element of `to` to the parameter's value.
    ///
    /// On CUDA an update takes time for each node that uses the parameter. If many kernels need the
    /// value, it is cheaper to fill one buffer with this method and let the kernels read that
    /// buffer.
    pub fn fill(&self, to: &mut impl Writable<Element = T>) -> Result<Completion> {
        capture::with_parameters(&[(self.id, 0)], || to.as_view_mut().fill(self.value))
    }

    /// Queues [`ops::scale`], with the parameter as the factor.
    #[cfg(feature = "ops")]
    pub fn scale(
        &self,
        to: &mut impl Writable<Element = T>,
        from: &impl Readable<Element = T>,
    ) -> Result<Completion> {
        capture::with_parameters(&[(self.id, 0)], || ops::scale(to, from, self.value))
    }
}

#[diagnostic::do_not_recommend]
impl<'a, T: Element> Argument<'a> for &Parameter<T> {}

impl<'a, T: Element> Push<'a> for &Parameter<T> {
    fn push(self, list: &mut List<'a>) {
        list.parameters.push((self.id, list.args.len()));
        self.value.push(list);
    }
}
