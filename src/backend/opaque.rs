//! A back end's own values.

use std::any::Any;
use std::sync::Arc;

/// Something of a back end's own that the crate keeps for it, and hands back to it alone.
pub type Opaque = Arc<dyn Any + Send + Sync>;
