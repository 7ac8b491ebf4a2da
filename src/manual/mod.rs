//! The manual, with one page for each topic. Start with the [`guide`].
//!
//! This module exists only in the documentation.

macro_rules! pages {
    ($($(#[$condition:meta])? $name:ident $path:literal,)*) => {$(
        $(#[$condition])?
        #[doc = include_str!($path)]
        #[doc = include_str!("links.html")]
        pub mod $name {}
    )*};
}

pages! {
    guide "../../docs/guide.md",
    kernels "../../docs/kernels.md",
    launches "../../docs/launches.md",
    #[cfg(feature = "emulator")]
    emulator "../../docs/emulator.md",
    checks "../../docs/checks.md",
    gpu_emulate "../../docs/gpu-emulate.md",
    current_stream "../../docs/current-stream.md",
    memory "../../docs/memory.md",
    blocking "../../docs/blocking.md",
    errors "../../docs/errors.md",
    drivers "../../docs/drivers.md",
    cudarc "../../docs/cudarc.md",
    #[cfg(feature = "hip")]
    hip "../../docs/hip.md",
    translation "../../docs/translation.md",
    random "../../docs/random.md",
    operations "../../docs/operations.md",
    programs "../../docs/programs.md",
    graphs "../../docs/graphs.md",
    kernel_cache "../../docs/kernel-cache.md",
    backends "../../docs/backends.md",
    #[cfg(feature = "remote")]
    remote "../../docs/remote.md",
    tracing "../../docs/tracing.md",
    performance "../../docs/performance.md",
    changelog "../../CHANGELOG.md",
    #[cfg(doctest)]
    readme "../../README.md",
}
