//! The `gpu-emulate` command, and the driver as a program sees it under that command.

#![cfg(target_os = "linux")]

#[macro_use]
mod support;

mod contexts;
mod images;
mod libraries;
mod memory;
mod mistakes;
mod options;
mod symbols;
mod waits;
