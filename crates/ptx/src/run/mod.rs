//! Running a kernel.
//!
//! Threads of the host take the blocks of the `grid` in order. A `block` gives its warps turns, and
//! a turn (`execute`) lasts until the warp waits for something.

mod access;
mod barrier;
mod block;
mod call;
mod collective;
mod compute;
mod execute;
mod fault;
mod global;
mod grid;
mod launch;
mod local;
mod locate;
mod paths;
mod printf;
mod races;
mod registers;
mod shared;
mod special;
mod turn;
mod unwritten;
mod words;

pub use launch::{Argument, Launch, Shape};
