//! CUDA C as a kernel language.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::includes::Includes;
use super::nvrtc::Compiler;
use super::{compile, fused};
use crate::backend::fused::FusedLoop;
use crate::backend::nvidia::LANGUAGE;
use crate::backend::{LoopGenerator, Source, Target, Toolchain};
use crate::error::Result;

/// The options that make NVRTC record the source line of each instruction.
const LINE_OPTIONS: [&str; 4] = ["--generate-line-info", "-lineinfo", "--device-debug", "-G"];

pub(crate) struct CudaToolchain {
    target: Target,
    /// Whether the toolchain makes PTX with line information for the emulator, instead of code for
    /// the driver.
    is_for_ptx: bool,
    /// The compiler is chosen once, so that a cache key and the compile that follows it use the
    /// same compiler even if a driver starts in between.
    compiler: OnceLock<Result<Compiler>>,
}

impl CudaToolchain {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, is_for_ptx: false, compiler: OnceLock::new() }
    }

    #[cfg(feature = "emulator")]
    pub(crate) fn for_ptx(target: Target) -> Self {
        Self { is_for_ptx: true, ..Self::new(target) }
    }

    /// Returns the compiler for `source`. PyTorch's wheels install an NVRTC with only some of the
    /// headers, and NVRTC needs the headers of its own release. So a source that may need the
    /// headers is compiled by a release that has all of them, if there is one.
    fn compiler(&self, source: &Source) -> Result<Compiler> {
        let choose = if self.is_for_ptx { Compiler::for_ptx } else { Compiler::new };
        let first = self.compiler.get_or_init(|| choose(self.target)).clone()?;
        let needs_another =
            Includes::find(source, &|| &[]).needs_toolkit() && first.toolkit().is_partial();
        Ok(needs_another.then(|| first.with_all_headers()).flatten().unwrap_or(first))
    }
}

impl Toolchain for CudaToolchain {
    fn language(&self) -> &str {
        LANGUAGE
    }

    fn target(&self) -> String {
        if self.is_for_ptx { format!("PTX for {}", self.target) } else { self.target.to_string() }
    }

    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        let mut source = Cow::Borrowed(source);
        let has_lines = |option: &String| LINE_OPTIONS.contains(&option.as_str());
        if self.is_for_ptx && !source.options.iter().any(has_lines) {
            source.to_mut().options.push(LINE_OPTIONS[0].to_owned());
        }
        compile::compile(&self.compiler(&source)?, kernel, &source)
    }

    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        let compiler = self.compiler(source)?;
        let key = key(source, &self.target(), compiler.identity(), &|| &compiler.toolkit().folders);
        Ok(key.map(|key| key.as_bytes().into()))
    }

    fn loop_generator(&self) -> Option<&dyn LoopGenerator> {
        Some(self)
    }

    fn needs(&self) -> &'static str {
        if self.is_for_ptx { "`cuda` source or `ptx`" } else { "`cuda` source, `ptx` or a `cubin`" }
    }
}

impl LoopGenerator for CudaToolchain {
    fn generate(&self, fused: &FusedLoop) -> Result<Source> {
        Ok(loop_source(fused))
    }
}

pub(crate) fn loop_source(fused: &FusedLoop) -> Source {
    // Without FMA contraction, products round as on the CPU, however the loops are fused.
    let options = vec!["--fmad=false".to_owned()];
    Source { text: fused::source(fused), options, ..Source::default() }
}

/// Returns the cache key of a compilation, or `None` if it is not known which files the source
/// includes.
pub(crate) fn key<'a>(
    source: &'a Source,
    target: &str,
    compiler: &str,
    toolkit: &'a dyn Fn() -> &'a [PathBuf],
) -> Option<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    // Prefix each field with its length, so that different splits of one text hash differently.
    let mut field = |text: &str| {
        hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
    };
    field(compiler);
    field(target);
    field(&source.text);
    field(&source.headers.len().to_string());
    source.headers.iter().flat_map(|(name, text)| [name, text]).for_each(|text| field(text));
    field(&source.instances.len().to_string());
    source.instances.iter().for_each(|name| field(name));
    field(&source.options.len().to_string());
    source.options.iter().for_each(|option| field(option));
    Some(hasher.update(Includes::find(source, toolkit).hash()?.as_bytes()).finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(text: &str, headers: &[(&str, &str)], options: &[&str]) -> Option<blake3::Hash> {
        let headers = headers.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        let options = options.iter().map(|&option| option.into()).collect();
        let source = Source { text: text.into(), headers, options, ..Source::default() };
        super::key(&source, "sm_80", "13.0", &|| &[])
    }

    #[test]
    fn every_field_counts() {
        let keys = [
            key("", &[], &[]),
            key("a", &[], &[]),
            key("", &[("a", "b")], &[]),
            key("", &[("ab", "")], &[]),
            key("", &[], &["a", "b"]),
            key("", &[], &["ab"]),
            super::key(&Source::default(), "sm_80", "12.9", &|| &[]),
            super::key(&Source::default(), "sm_90", "13.0", &|| &[]),
        ];
        assert_eq!(keys.iter().flatten().collect::<std::collections::HashSet<_>>().len(), 8);
    }

    #[test]
    fn unknown_files_give_no_key() {
        assert!(key("#include <a.h>", &[], &["--pre-include=b.h"]).is_some());
        assert!(key("#define NAME <a.h>\n#include NAME", &[], &[]).is_none());
        assert!(key("#include <a.h>", &[("a.h", "#include NAME")], &["-DNAME=<b.h>"]).is_none());
    }
}
