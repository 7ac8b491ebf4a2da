//! Loading PTX, and finding its kernels and variables by their C++ names.

use std::ops::Range;
use std::sync::Arc;

use gpu_futures_ptx::{self as ptx, Reason, Refusal};

use super::limits;
use crate::backend::nvidia::image::FAT_BINARY;
use crate::backend::nvidia::image::symbols::{SymbolType, Symbols};
use crate::backend::{Function, LoadedModule, Variables};
use crate::error::{Error, Result};

/// The magic numbers at the start of a cubin and of a fat binary.
const MACHINE_CODE: [[u8; 4]; 2] = [elf::abi::ELFMAGIC, FAT_BINARY];

pub(super) struct PtxModule {
    module: Arc<ptx::Module>,
    symbols: Symbols,
}

impl PtxModule {
    /// Loads a PTX image. The name `kernel` is used only in error messages.
    pub(super) fn load(kernel: &str, image: &[u8]) -> Result<Self> {
        if MACHINE_CODE.iter().any(|start| image.starts_with(start)) {
            return Err(Error::unsupported(format!(
                "cubins or fat binaries (kernel {kernel:?}): the emulator needs `cuda` source or `ptx`"
            )));
        }
        let module = ptx::Module::load(image).map_err(|refusal| error(kernel, &refusal))?;
        Ok(Self { module: Arc::new(module), symbols: Symbols::read(image) })
    }

    pub(super) fn kernel(&self, name: &str) -> Result<ptx::Kernel> {
        let found =
            ptx::Kernel::find(&self.module, self.symbols.resolve(SymbolType::Kernel, name)?);
        let found = found.ok_or_else(|| self.symbols.no_entry(name, ""))?;
        found.map_err(|refusal| error(name, &refusal))
    }
}

impl LoadedModule for PtxModule {
    fn function(&self, name: &str) -> Result<Function> {
        let kernel = self.kernel(name)?;
        let sizes = kernel.entry.parameters.iter().map(ExactSizeIterator::len).collect();
        Ok(Function::new(name, Some(sizes), limits::limits(&kernel), kernel))
    }

    fn variables(&self) -> Option<&dyn Variables> {
        Some(self)
    }
}

impl Variables for PtxModule {
    fn is_empty(&self) -> bool {
        !self.symbols.may_have_variables()
    }

    fn writable(&self) -> Option<Vec<u64>> {
        self.symbols.writable()?.map(|symbol| Some(self.module.variable(symbol)?.start)).collect()
    }

    fn find(&self, name: &str) -> Result<Range<u64>> {
        let found = self.module.variable(self.symbols.resolve(SymbolType::Variable, name)?);
        found.ok_or_else(|| Error::VariableNotFound {
            name: name.to_owned(),
            known: self.symbols.names(SymbolType::Variable),
        })
    }
}

pub(super) fn kernel_of(function: &Function) -> Result<&ptx::Kernel> {
    function.handle().ok_or_else(|| Error::unsupported("another device's kernel"))
}

fn error(kernel: &str, refusal: &Refusal) -> Error {
    match refusal.reason {
        Reason::Malformed => Error::Compile { kernel: kernel.to_owned(), log: refusal.to_string() },
        Reason::Unsupported => Error::unsupported(format!("{refusal} of kernel {kernel:?}")),
    }
}
