//! A loaded module whose kernels and variables are found by their C++ names.

use std::ops::Range;
use std::sync::Arc;

use super::module::{Entry, Module, Retired};
use crate::backend::nvidia::image::symbols::{SymbolType, Symbols};
use crate::error::{Error, Result};

/// Its methods need the context entered.
pub(super) struct NamedModule {
    module: Arc<Module>,
    pub(super) symbols: Symbols,
}

impl NamedModule {
    /// As [`Module::load`].
    pub(super) fn load(kernel: &str, image: &[u8], retired: &Retired) -> Result<Self> {
        Ok(Self { module: Module::load(kernel, image, retired)?, symbols: Symbols::read(image) })
    }

    pub(super) fn entry(&self, name: &str) -> Result<Entry> {
        match self.module.entry(self.symbols.resolve(SymbolType::Kernel, name)?) {
            Err(Error::EntryNotFound { .. }) => Err(self.symbols.no_entry(name, "")),
            found => found,
        }
    }

    pub(super) fn writable_variables(&self) -> Option<Vec<u64>> {
        let address = |symbol| Some(self.module.variable(symbol).ok()??.start);
        self.symbols.writable()?.map(address).collect()
    }

    pub(super) fn variable(&self, name: &str) -> Result<Range<u64>> {
        let found = self.module.variable(self.symbols.resolve(SymbolType::Variable, name)?)?;
        found.ok_or_else(|| Error::VariableNotFound {
            name: name.to_owned(),
            known: self.symbols.names(SymbolType::Variable),
        })
    }
}
