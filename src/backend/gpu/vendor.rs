//! Whose driver a context belongs to. The code that both vendors share calls the driver through this.

#[cfg(feature = "hip")]
use crate::backend::amd::runtime;
use crate::backend::nvidia::api::Api;
use crate::backend::nvidia::driver;
use crate::error::Result;

const NOT_READY: u32 = 600;

/// Calls a vendor's function by its name in CUDA. If the driver lacks it, the result is
/// [`Error::Unsupported`](crate::Error::Unsupported).
macro_rules! call {
    ($vendor:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        let vendor: $crate::backend::gpu::vendor::Vendor = $vendor;
        match vendor.api() {
            Ok(api) => vendor.check(stringify!($name), (api.$name)($($arg),*)),
            Err(error) => Err(error),
        }
    }};
}
pub(crate) use call;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Nvidia,
    #[cfg(feature = "hip")]
    Amd,
}

impl Vendor {
    #[inline]
    pub(crate) fn api(self) -> Result<&'static Api> {
        match self {
            Self::Nvidia => driver::api(),
            #[cfg(feature = "hip")]
            Self::Amd => runtime::api(),
        }
    }

    /// Turns the status code of a call into a `Result`.
    #[inline]
    pub(crate) fn check(self, call: &'static str, code: u32) -> Result<()> {
        match self {
            Self::Nvidia => driver::check(call, code),
            #[cfg(feature = "hip")]
            Self::Amd => runtime::check(call, code),
        }
    }

    /// Like [`check`](Self::check), for a query: "not ready" gives `Ok(false)`.
    pub(crate) fn check_query(self, call: &'static str, code: u32) -> Result<bool> {
        if code == NOT_READY { Ok(false) } else { self.check(call, code).map(|()| true) }
    }

    /// Whether a callback's status tells that the work before it has succeeded. HIP always says so.
    pub(super) fn has_true_callbacks(self) -> bool {
        self == Self::Nvidia
    }
}
