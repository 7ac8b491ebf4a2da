//! One suite for every back end. It runs on `Device::best()`, so the same binary tests a GPU.

mod accounting;
mod backends;
mod buffers;
mod faults;
mod graphs;
mod guards;
mod kernels;
mod ops;
mod leases;
mod ordering;
mod random;
mod real;
mod streams;
mod support;
mod timing;
mod traces;
mod waiting;
