//! The remote device and its server. Everything here listens and connects on 127.0.0.1.

mod access;
mod bad_replies;
mod bad_requests;
mod device;
mod failures;
mod fixtures;
mod launches;
mod limits;
#[allow(dead_code, reason = "it is the main suite's")]
#[path = "../suite/support.rs"]
mod support;
mod unauthenticated;
#[allow(dead_code, reason = "it is the crate's")]
#[path = "../../src/remote/wire.rs"]
mod wire;
