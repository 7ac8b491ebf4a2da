//! Running a kernel.
//!
//! Host threads take the launch's blocks in order (`grid`). A block runs its warps in turns
//! (`block`), and a turn lasts until the warp waits for something (`execute`).

mod access;
mod atomic;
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
mod in_flight;
mod launch;
mod local;
mod locate;
mod mbarrier;
mod pages;
mod paths;
mod phases;
mod place;
mod printf;
mod product;
mod races;
mod registers;
mod shared;
mod special;
mod suspects;
mod tensor;
mod turn;
mod words;

pub use fault::{Cause, Report};
pub use footprint::Footprint;
pub use launch::{Argument, Launch, Settings, Shape};
