//! Values that only their back end understands.

use std::any::Any;
use std::sync::Arc;

/// A value that the crate stores for a back end without inspecting it, and passes only to that back
/// end.
pub type Opaque = Arc<dyn Any + Send + Sync>;
