//! Race detection in shared and global memory.
//!
//! Each access leaves a stamp (`stamp`) in the history of its page (`history`, `words`). A later access looks for
//! stamps that do not happen before it (`order`, `clock`), and judges each such pair (`hazard`).

mod clock;
mod global;
mod hazard;
mod history;
mod messages;
mod order;
mod record;
mod report;
mod stamp;
mod words;

pub(super) use global::{GlobalHistory, KnownPages};
pub(super) use hazard::{Harm, Hazard};
pub(super) use history::Page;
pub(super) use order::{Order, View};
pub(super) use record::pages_for;
pub(super) use stamp::{Action, Layout, Time};
