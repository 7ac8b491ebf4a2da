//! A loaded module whose kernels and variables are found by their C++ names.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::Gpu;
use super::context::Context;
use super::module::Module;
use crate::backend::nvidia::image::symbols::{SymbolType, Symbols};
use crate::backend::{Function, LaunchLimits, LoadedModule, Variables};
use crate::error::{Error, Result};

pub(super) struct NamedModule {
    module: Arc<Module>,
    symbols: Symbols,
    /// The sizes of each kernel's parameters by its symbol, if the driver cannot tell them.
    parameters: HashMap<String, Vec<usize>>,
    context: Context,
    /// The device's launch limits. Each kernel's limits are derived from them.
    limits: LaunchLimits,
}

impl NamedModule {
    /// Loads `image` as [`Module::load`] does.
    pub(super) fn load(
        gpu: &Gpu,
        label: &str,
        image: &[u8],
        parameters: HashMap<String, Vec<usize>>,
    ) -> Result<Self> {
        let _entered = gpu.context.enter()?;
        Ok(Self {
            module: Module::load(gpu.context.vendor(), label, image, &gpu.retired)?,
            symbols: Symbols::read(image),
            parameters,
            context: gpu.context,
            limits: gpu.limits,
        })
    }
}

impl LoadedModule for NamedModule {
    fn function(&self, name: &str) -> Result<Function> {
        let _entered = self.context.enter()?;
        let symbol = self.symbols.resolve(SymbolType::Kernel, name)?;
        match self.module.entry(symbol) {
            Err(Error::EntryNotFound { .. }) => Err(self.symbols.no_entry(name, "")),
            entry => entry?.into_function(name, self.limits, self.parameters.get(symbol).cloned()),
        }
    }

    fn variables(&self) -> Option<&dyn Variables> {
        Some(self)
    }
}

impl Variables for NamedModule {
    fn is_empty(&self) -> bool {
        !self.symbols.may_have_variables()
    }

    fn writable(&self) -> Option<Vec<u64>> {
        let _entered = self.context.enter().ok()?;
        let address = |symbol| Some(self.module.variable(symbol).ok()??.start);
        self.symbols.writable()?.map(address).collect()
    }

    fn find(&self, name: &str) -> Result<Range<u64>> {
        let _entered = self.context.enter()?;
        let found = self.module.variable(self.symbols.resolve(SymbolType::Variable, name)?)?;
        found.ok_or_else(|| Error::VariableNotFound {
            name: name.to_owned(),
            known: self.symbols.names(SymbolType::Variable),
        })
    }
}
