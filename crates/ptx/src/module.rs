//! Loaded PTX.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use super::code::Location;
use super::decode::{self, Decoded};
use super::refusal::Result;
use super::syntax;

/// Decoded code, and the memory of its variables.
pub struct Module {
    pub(crate) decoded: Decoded,
    /// The module's `.version`, such as `8.4`.
    pub version: String,
    /// The module's `.target`, such as `sm_90a`.
    pub target: String,
    /// The names of the source files, by number.
    files: HashMap<u32, String>,
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").finish_non_exhaustive()
    }
}

impl Module {
    /// Parses and decodes PTX. An unsupported instruction does not fail the load. Only the
    /// [kernels](super::Kernel) that can reach that instruction are refused.
    pub fn load(image: &[u8]) -> Result<Self> {
        let unit = syntax::parse(image)?;
        // Only the file name is kept, because NVRTC gives in-memory source a path in the working
        // directory.
        let name = |path: &str| path.rsplit(['/', '\\']).next().unwrap_or(path).to_owned();
        let files = unit.files.iter().map(|&(number, path)| (number, name(path))).collect();
        let (version, target) = (unit.version.to_owned(), unit.target.to_owned());
        Ok(Self { decoded: decode::decode(&unit)?, version, target, files })
    }

    /// The symbols of the entry points, in no particular order.
    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.decoded.entries.keys().map(String::as_str)
    }

    /// The addresses of a `.global` or `.const` variable, which are valid while the module lives.
    pub fn variable(&self, symbol: &str) -> Option<Range<u64>> {
        self.decoded.variables.get(symbol).cloned()
    }

    /// Where an instruction came from, for a report.
    pub(crate) fn describe(&self, at: usize) -> String {
        let Location { ptx_line, source, inlined_at } = self.decoded.code[at].location;
        let place = |it: Option<[u32; 2]>| {
            it.and_then(|[file, line]| Some(format!("{}:{line}", self.files.get(&file)?)))
        };
        match (place(source), place(inlined_at)) {
            (Some(line), Some(call)) => format!("{line}, inlined at {call} (PTX line {ptx_line})"),
            (Some(line), None) | (None, Some(line)) => format!("{line} (PTX line {ptx_line})"),
            (None, None) => format!("PTX line {ptx_line}"),
        }
    }
}
