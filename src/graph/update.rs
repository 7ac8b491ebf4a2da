//! Changing a graph's scalars and buffers.

use std::sync::Arc;

use super::version::Version;
use super::{Graph, Parameter};
use crate::backend::{Arg, Region, Scalar, Work};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::kernel::{Argument, List};
use crate::memory::Readable;

/// The largest alignment that a rebind preserves. A kernel may rely on it if the buffer had it
/// during capture.
const ALIGN: u64 = 16;

impl Graph {
    /// Changes a parameter's value in this graph. Launches that are already queued keep the old
    /// value.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the graph does not have the parameter. After any error the graph is
    /// unchanged.
    pub fn set<T: Element>(&self, parameter: &Parameter<T>, value: T) -> Result<()> {
        let bytes = || Arg::Bytes(bytemuck::bytes_of(&value).into());
        let value = Scalar::of(value).map_or_else(bytes, Arg::Scalar);
        self.update(|Version { replay, .. }| {
            if replay.changes.nodes_with(parameter.id).next().is_none() {
                return Err(Error::invalid(
                    "parameter",
                    "no work of this graph was captured with it",
                ));
            }
            *replay = replay.with(self.device(), replay.changes.with_value(parameter.id, value))?;
            Ok(())
        })
    }

    /// Makes the graph use `new` wherever it uses `old`, and releases the graph's reference to
    /// `old`. Launches that are already queued keep using `old`.
    ///
    /// Both must be whole buffers, or whole pinned buffers, of the same type and length. Pass `new`
    /// as `&buffer`, or as `&mut buffer` if the graph writes it.
    ///
    /// ```
    /// # use gpu_futures::{Buffer, Device, Result, Stream};
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let (first, second, mut out) = (Buffer::full(2, 1)?, Buffer::full(2, 2)?, Buffer::zeros(2)?);
    /// let graph = Stream::new(&Device::best()?)?.capture(|| out.copy_from(&first).map(drop))?;
    /// graph.rebind(&first, &second)?;
    /// graph.launch()?;
    /// assert_eq!(out.to_vec().await?, [2, 2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`Error::LengthMismatch`] or [`Error::DeviceMismatch`].
    /// - [`Error::Misaligned`] if `new` is less aligned than `old`, as a part of a split buffer may
    ///   be. Alignment beyond 16 bytes is ignored.
    /// - [`Error::Invalid`] if the types differ, if the graph does not use `old` or already uses
    ///   `new`, or if the address of `old` was given to a foreign call, to [`Reads`](crate::Reads)
    ///   or to [`Writes`](crate::Writes).
    ///
    /// After any error the graph is unchanged.
    pub fn rebind<'a>(&self, old: &impl Readable, new: impl Argument<'a>) -> Result<()> {
        let refuse = |reason: &str| Err(Error::invalid("buffer to rebind", reason));
        let old = old.as_view();
        let mut list = List::default();
        new.push(&mut list);
        let (&[Arg::Read(given) | Arg::Write(given)], &[new]) = (&list.args[..], &list.uses[..])
        else {
            return refuse("the new one must be `&` or `&mut` of a buffer or a pinned buffer");
        };
        let had = old.region();
        let old = old.allocation;
        self.device().check_same(&old.device, "the old buffer")?;
        self.device().check_same(&new.allocation.device, "the new buffer")?;
        if had.byte_len() != old.bytes || given.byte_len() != new.allocation.bytes {
            return refuse("a graph rebinds whole buffers, not views; see `Buffer::into_chunks`");
        }
        check_alike(had, given)?;
        self.update(|version| {
            let Some(held) = version.find(old) else {
                return refuse("the graph does not use the old one");
            };
            if held.access.writes() && !new.writes() {
                return refuse("the graph writes it, so the new one must be given as `&mut`");
            }
            if version.find(new.allocation).is_some() && !Arc::ptr_eq(old, new.allocation) {
                return refuse("the graph uses the new one already");
            }
            if version.works_in(&had).iter().any(|(_, work)| has_address(work, &had)) {
                return refuse("a foreign call, `Reads` or `Writes` has the old one's address");
            }
            version.replace(old, new.allocation)
        })
    }
}

fn check_alike(old: Region, new: Region) -> Result<()> {
    let kind = |region: Region| {
        format!(
            "{} of {}",
            if region.on_host { "a pinned buffer" } else { "a buffer" },
            region.element
        )
    };
    if (old.element, old.on_host) != (new.element, new.on_host) {
        let reason = format!("the new one is {}, but must be {}", kind(new), kind(old));
        return Err(Error::invalid("buffer to rebind", reason));
    }
    Error::check_len("the new buffer", old.len, new.len)?;
    let align = 1 << (old.address | ALIGN).trailing_zeros();
    if new.address.is_multiple_of(align) {
        Ok(())
    } else {
        Err(Error::Misaligned { address: new.address, align: align as usize })
    }
}

/// Whether `work` accesses part of `buffer` through an address that the crate cannot rewrite.
fn has_address(work: &Work<'_>, buffer: &Region) -> bool {
    let has = |regions: &[Region]| regions.iter().any(|region| buffer.covers(region));
    match work {
        Work::Foreign { regions, .. } => has(regions),
        Work::Launch { args, .. } => {
            args.iter().any(|arg| matches!(arg, Arg::Reads(all) | Arg::Writes(all) if has(all)))
        }
        _ => false,
    }
}
