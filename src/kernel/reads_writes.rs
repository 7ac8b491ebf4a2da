//! Memory that a kernel reaches through addresses inside a structure or a table.

use super::argument::Argument;
use super::argument::sealed::{ConstPointer, List, MutPointer, Push};
use crate::backend::{Arg, Region};
use crate::device::allocation::Use;

/// Declares buffers or views that a kernel reads through their
/// [addresses](crate::Buffer::address). They are then ordered, kept alive and captured as if each
/// were passed by `&`.
///
/// `Reads` wraps anything that iterates over the buffers, such as `[&x, &y]` or `&pages`, and can
/// be at any position among the arguments. Device code has no parameter for it. A CPU body has a
/// parameter of the type `Reads<Vec<&[T]>>`, in which each slice starts at its buffer's address.
#[derive(Clone, Copy, Debug)]
pub struct Reads<I>(pub I);

/// Like [`Reads`], for buffers or views that the kernel may also write, as if each were passed by
/// `&mut`. A CPU body takes `Writes<Vec<&mut [T]>>`.
///
/// Like any buffer that is written, these buffers cannot also be passed as another argument:
///
/// ```compile_fail,E0502
/// # use gpu_futures::{Buffer, Kernel, LaunchConfig, Writes};
/// # fn f(kernel: Kernel, config: LaunchConfig, mut pages: Vec<Buffer<f32>>) {
/// unsafe { kernel.launch(config, (&pages[0], Writes(&mut pages))) };
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # use gpu_futures::{Buffer, Kernel, LaunchConfig, Writes};
/// # fn f(kernel: Kernel, config: LaunchConfig, pages: Vec<Buffer<f32>>) {
/// unsafe { kernel.launch(config, (Writes(&pages),)) };
/// # }
/// ```
#[derive(Debug)]
pub struct Writes<I>(pub I);

#[diagnostic::do_not_recommend]
impl<'a, I: IntoIterator<Item: ConstPointer<'a>>> Argument<'a> for Reads<I> {}

impl<'a, I: IntoIterator<Item: ConstPointer<'a>>> Push<'a> for Reads<I> {
    fn push(self, list: &mut List<'a>) {
        declare(list, Arg::Reads, self.0.into_iter().map(ConstPointer::locate));
    }
}

#[diagnostic::do_not_recommend]
impl<'a, I: IntoIterator<Item: MutPointer<'a>>> Argument<'a> for Writes<I> {}

impl<'a, I: IntoIterator<Item: MutPointer<'a>>> Push<'a> for Writes<I> {
    fn push(self, list: &mut List<'a>) {
        declare(list, Arg::Writes, self.0.into_iter().map(MutPointer::locate));
    }
}

fn declare<'a>(
    list: &mut List<'a>,
    variant: fn(Box<[Region]>) -> Arg,
    memory: impl Iterator<Item = (Region, Use<'a>)>,
) {
    list.uses.reserve(memory.size_hint().0);
    let regions = memory.map(|(region, used)| {
        list.uses.push(used);
        region
    });
    let arg = variant(regions.collect());
    list.args.push(arg);
}
