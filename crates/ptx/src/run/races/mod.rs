//! Race detection in shared and global memory.
//!
//! Each access leaves a stamp (`stamp`) in the history of its words (`history`). A later access looks for
//! stamps that do not happen before it (`order`, `clock`), and judges each such pair (`hazard`).

mod clock;
mod hazard;
mod history;
mod order;
mod record;
mod report;
mod stamp;

pub(super) use hazard::{Harm, Hazard};
pub(super) use history::Page;
pub(super) use order::{Order, View};
pub(super) use record::{GlobalHistory, pages_for};
pub(super) use stamp::{Action, Layout, Time};
