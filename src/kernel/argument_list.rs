//! Arguments that are put together at run time.

use super::argument::sealed::{List, Push};
use super::argument::{Argument, Arguments};

/// The arguments of a launch, for when their number or types are known only at run time. They are
/// checked at the launch, as a tuple's are.
///
/// A launch takes the list by value, or as `&mut` so that it can be launched again.
///
/// ```
/// # use gpu_futures::{ArgumentList, Buffer, Completion, Kernel, LaunchConfig, Result};
/// # fn f(sum: Kernel, inputs: &[Buffer<f32>], out: &mut Buffer<f32>) -> Result<Completion> {
/// let (len, mut args) = (out.len(), ArgumentList::new());
/// for input in inputs {
///     args.push(input);
/// }
/// args.push(out).push(len);
/// // SAFETY: `sum` was generated for this many inputs, and each has `len` elements.
/// unsafe { sum.launch(LaunchConfig::for_len(len), args) }
/// # }
/// ```
///
/// The list borrows its buffers until it is dropped:
///
/// ```compile_fail,E0502
/// # fn f(mut x: gpu_futures::Buffer<f32>) {
/// let mut args = gpu_futures::ArgumentList::new();
/// args.push(&x);
/// args.push(&mut x);
/// # }
/// ```
///
/// A list cannot be launched through a shared reference, since two threads could then write its
/// buffers at once:
///
/// ```compile_fail,E0277
/// # fn f(kernel: gpu_futures::Kernel, config: gpu_futures::LaunchConfig) {
/// unsafe { kernel.launch(config, &gpu_futures::ArgumentList::new()) };
/// # }
/// ```
#[derive(Debug, Default)]
pub struct ArgumentList<'a>(List<'a>);

impl<'a> ArgumentList<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next argument.
    pub fn push(&mut self, argument: impl Argument<'a>) -> &mut Self {
        argument.push(&mut self.0);
        self
    }

    fn pass_parameters(&self, list: &mut List<'a>) {
        let start = list.args.len();
        list.parameters.extend(self.0.parameters.iter().map(|&(id, index)| (id, start + index)));
    }
}

impl<'a> Arguments<'a> for ArgumentList<'a> {}
impl<'a> Arguments<'a> for &mut ArgumentList<'a> {}

impl<'a> Push<'a> for ArgumentList<'a> {
    fn push(mut self, list: &mut List<'a>) {
        self.pass_parameters(list);
        list.args.append(&mut self.0.args);
        list.uses.append(&mut self.0.uses);
        list.loans.append(&mut self.0.loans);
    }
}

impl<'a> Push<'a> for &mut ArgumentList<'a> {
    fn push(self, list: &mut List<'a>) {
        self.pass_parameters(list);
        list.args.extend(self.0.args.iter().cloned());
        list.uses.extend_from_slice(&self.0.uses);
        list.loans.extend_from_slice(&self.0.loans);
    }
}
