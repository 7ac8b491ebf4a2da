//! Buffers, and the ordering that keeps streams from racing on them.

pub(crate) mod allocation;
mod buffer;
mod copy;
mod methods;
mod pinned;
pub(crate) mod recording;
mod staging;
mod submit;
mod uses;
mod view;

pub use buffer::Buffer;
pub use pinned::{PinnedBuffer, PinnedMut, PinnedRef};
pub(crate) use submit::Use;
pub(crate) use uses::Access;
pub use view::{Readable, View, ViewMut, Writable};

use crate::backend::Target;
use crate::device::Device;

fn runs_on_host(device: &Device) -> bool {
    device.inner().state.backend.target() == Some(Target::Host)
}
