//! Changing a graph's scalars and buffers.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::handle::Version;
use super::{Graph, Parameter};
use crate::backend::{Arg, Region, Scalar, Work};
use crate::capture::Held;
use crate::device::allocation::Allocation;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::kernel::{Argument, List};
use crate::memory::Readable;

/// What a kernel may count on, if a buffer had it when the kernel was captured.
const ALIGN: u64 = 16;

impl Graph {
    /// Changes a parameter's value in this graph. Launches that are queued keep the old one.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the graph does not have the parameter. After any error the graph is as
    /// it was.
    pub fn set<T: Element>(&self, parameter: &Parameter<T>, value: T) -> Result<()> {
        let bytes = || Arg::Bytes(bytemuck::bytes_of(&value).into());
        let value = Scalar::of(value).map_or_else(bytes, Arg::Scalar);
        self.update(|Version { replay, memory }| {
            if !replay.changes.parameters().iter().any(|used| used.id == parameter.id) {
                return Err(Error::invalid(
                    "parameter",
                    "no work of this graph was captured with it",
                ));
            }
            let changes = replay.changes.with_value(parameter.id, value);
            Ok(Version { replay: replay.with(self.device(), changes)?, memory: Arc::clone(memory) })
        })
    }

    /// Has the graph use `new` wherever it uses `old`, and lets go of `old`. Launches that are
    /// queued keep using `old`.
    ///
    /// Both are whole buffers, or whole pinned buffers, of one type and length. `new` is `&` of one,
    /// or `&mut` if the graph writes it.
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
    /// [`Error::LengthMismatch`], [`Error::DeviceMismatch`], [`Error::Misaligned`] for a part that
    /// is less aligned than `old`, up to 16 bytes, or [`Error::Invalid`]: for another type, if the graph does not use
    /// `old` or uses `new` already, or if a foreign call or [`Reads`](crate::Reads) or
    /// [`Writes`](crate::Writes) has the address of `old`. After any error the graph is as it was.
    pub fn rebind<'a>(&self, old: &impl Readable, new: impl Argument<'a>) -> Result<()> {
        let refuse = |reason: &str| Err(Error::invalid("buffer to rebind", reason));
        let (old, mut list) = (old.as_view(), List::default());
        new.push(&mut list);
        let (&[Arg::Read(given) | Arg::Write(given)], &[new]) = (&list.args[..], &list.uses[..])
        else {
            return refuse("the new one must be `&` or `&mut` of a buffer or a pinned buffer");
        };
        let (had, old) = (old.region(), old.allocation);
        self.device().check_same(&old.device, "the old buffer")?;
        self.device().check_same(&new.allocation.device, "the new buffer")?;
        if had.byte_len() != old.bytes || given.byte_len() != new.allocation.bytes {
            return refuse("a graph rebinds whole buffers, not views; see `Buffer::into_chunks`");
        }
        check_alike(had, given)?;
        self.update(|version| {
            let find = |it| version.memory.iter().find(|held| Arc::ptr_eq(&held.allocation, it));
            match find(old) {
                None => refuse("the graph does not use the old one"),
                Some(held) if held.access.writes() && !new.writes() => {
                    refuse("the graph writes it, so the new one must be given as `&mut`")
                }
                _ if find(new.allocation).is_some() && !Arc::ptr_eq(old, new.allocation) => {
                    refuse("the graph uses the new one already")
                }
                _ if version.replay.works().any(|work| has_address(&work, &had)) => {
                    refuse("a foreign call, `Reads` or `Writes` has the old one's address")
                }
                _ => Ok(()),
            }?;
            self.moved(version, old, new.allocation)
        })
    }

    /// `version` with the start of `new` in place of `old`. Nobody else is using `new` in a way that
    /// the graph's use of it would race with.
    pub(super) fn moved(
        &self,
        version: &Version,
        old: &Arc<Allocation>,
        new: &Arc<Allocation>,
    ) -> Result<Version> {
        let (from, to) = (old.whole(), new.whole());
        let relocate = |(index, work): (usize, Cow<'_, Work<'static>>)| {
            let (mut work, mut is_changed) = (work.into_owned(), false);
            work.for_regions(|region| {
                if from.contains(region) {
                    (*region, is_changed) = (region.moved(&from, &to), true);
                }
            });
            is_changed.then_some((index, work))
        };
        let works = version.replay.works().enumerate().filter_map(relocate);
        let changes = version.replay.changes.with_works(works);
        let replace = |held: &Held| match Arc::ptr_eq(&held.allocation, old) {
            true if held.has_temporaries => Held::temporaries(Arc::clone(new)),
            true => Held { allocation: Arc::clone(new), ..*held },
            false => held.clone(),
        };
        new.is_in_graph.store(true, Relaxed);
        new.is_temporary.store(false, Relaxed);
        let memory = version.memory.iter().map(replace).collect();
        Ok(Version { replay: version.replay.with(self.device(), changes)?, memory })
    }
}

fn check_alike(old: Region, new: Region) -> Result<()> {
    let kind = |region: Region| {
        format!(
            "{} of {}",
            if region.on_host { "a pinned buffer" } else { "a buffer" },
            region.item()
        )
    };
    if (old.item(), old.on_host) != (new.item(), new.on_host) {
        let reason = format!("the new one is {}, but must be {}", kind(new), kind(old));
        return Err(Error::invalid("buffer to rebind", reason));
    }
    let len = |region: Region| region.len / region.structure.max(1) as usize;
    Error::check_len("the new buffer", len(old), len(new))?;
    let align = 1 << (old.address | ALIGN).trailing_zeros();
    match new.address.is_multiple_of(align) {
        true => Ok(()),
        false => Err(Error::Misaligned { address: new.address, align: align as usize }),
    }
}

/// Whether `work` finds some of `buffer` by an address that the crate cannot change.
fn has_address(work: &Work<'_>, buffer: &Region) -> bool {
    let has = |regions: &[Region]| regions.iter().any(|region| buffer.contains(region));
    match work {
        Work::Foreign { regions, .. } => has(regions),
        Work::Launch { args, .. } => {
            args.iter().any(|arg| matches!(arg, Arg::Reads(all) | Arg::Writes(all) if has(all)))
        }
        _ => false,
    }
}
