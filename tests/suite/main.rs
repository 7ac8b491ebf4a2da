//! One suite for every back end. It runs on `Device::best()`, so the same binary tests a GPU.

mod graphs;
mod streams;
mod support;
