//! Running a kernel.
//!
//! Host threads take the launch's blocks in order (`grid`). A block runs its warps in turns
//! (`block`), and a turn lasts until the warp waits for something (`execute`).

mod access;
mod barrier;
mod block;
mod call;
mod collective;
mod compute;
mod copies;
mod execute;
mod fault;
mod footprint;
mod global;
mod grid;
mod launch;
mod local;
mod locate;
mod mbarrier;
mod paths;
mod phases;
mod printf;
mod product;
mod races;
mod registers;
mod shared;
mod special;
mod tensor;
mod turn;
mod unwritten;
mod words;

pub use fault::{Cause, Report};
pub use footprint::Footprint;
pub use launch::{Argument, Launch, Shape};
