//! Buffers, their views, and copies between them.

mod allocate;
mod buffer;
mod convert;
mod copy;
mod fill;
mod io;
mod loan;
mod methods;
mod peer;
mod pinned;
mod ranges;
mod staging;
mod view;

pub use buffer::Buffer;
pub(crate) use loan::Loan;
pub use pinned::{OwnedPinnedRef, PinnedBuffer, PinnedMut, PinnedRef};
pub use view::{Readable, View, ViewMut, Writable};
