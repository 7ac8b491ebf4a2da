//! Kernels as back ends see them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use smol_str::SmolStr;

use super::{Arg, LaunchLimits};

type Closure = dyn Fn(&[Arg]) + Send + Sync;

/// The CPU body of a kernel.
#[derive(Clone)]
pub struct HostBody(Arc<Closure>);

impl HostBody {
    /// Wraps `body`, which may rely on the contract of [`call`](Self::call).
    pub fn new(body: impl Fn(&[Arg]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(body))
    }

    /// Runs the whole launch. A panic in the body counts as a fault of the kernel.
    ///
    /// # Safety
    ///
    /// `args` must be the arguments of a [`Work::Launch`](super::Work::Launch) of this kernel whose
    /// turn to run has come, on a device whose loader is
    /// [`Loader::Closures`](super::Loader::Closures).
    pub unsafe fn call(&self, args: &[Arg]) {
        (self.0)(args);
    }
}

impl fmt::Debug for HostBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HostBody")
    }
}

/// A loaded kernel. The crate may drop it while its launches are still queued.
#[derive(Clone, Debug)]
pub struct Function(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    name: SmolStr,
    parameter_sizes: Option<Vec<usize>>,
    limits: LaunchLimits,
    handle: Box<dyn Any + Send + Sync>,
}

impl Function {
    /// Describes a kernel. The crate checks each launch against `limits`, and against
    /// `parameter_sizes`, which are in bytes, if they are given.
    pub fn new(
        name: &str,
        parameter_sizes: Option<Vec<usize>>,
        limits: LaunchLimits,
        handle: impl Any + Send + Sync,
    ) -> Self {
        Self(Arc::new(Loaded {
            name: name.into(),
            parameter_sizes,
            limits,
            handle: Box::new(handle),
        }))
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns a copy of the name without allocating.
    #[inline]
    pub(crate) fn shared_name(&self) -> SmolStr {
        self.0.name.clone()
    }

    /// A number that no other live function has.
    #[inline]
    pub(crate) fn unique_id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Returns the handle that was passed to `new`, if it is a `T`.
    pub fn handle<T: Any>(&self) -> Option<&T> {
        self.0.handle.downcast_ref()
    }

    /// The size of each parameter in bytes, if the back end knows them.
    pub fn parameter_sizes(&self) -> Option<&[usize]> {
        self.0.parameter_sizes.as_deref()
    }

    /// The limits that were passed to `new`.
    pub fn limits(&self) -> &LaunchLimits {
        &self.0.limits
    }
}
