//! The kernels and the server, with a tiny random model. Only the CUDA kernels need NVRTC.

mod api;
mod kernels;
mod random;
mod server;

/// No size is a multiple of a warp or of a page.
const TINY: random::Shape =
    random::Shape { vocabulary: 301, positions: 100, width: 42, heads: 2, layers: 2 };
