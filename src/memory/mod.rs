//! Buffers, their views, and copies between them.

mod allocate;
mod buffer;
mod copy;
mod methods;
mod pinned;
mod staging;
mod view;

pub use buffer::Buffer;
pub use pinned::{PinnedBuffer, PinnedMut, PinnedRef};
pub use view::{Readable, View, ViewMut, Writable};
