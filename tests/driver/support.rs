//! What the tests share.

use gpu_futures::{Device, Stream};

pub fn gpu() -> Device {
    Device::open("cuda:0").unwrap()
}

pub fn streams<const N: usize>() -> [Stream; N] {
    std::array::from_fn(|_| Stream::new(&gpu()).unwrap())
}
