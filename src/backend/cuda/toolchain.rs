//! CUDA C as a kernel language.

use std::sync::OnceLock;

use super::fused;
use super::nvrtc::Compiler;
use crate::backend::fused::FusedLoop;
use crate::backend::{Source, Target, Toolchain};
use crate::error::Result;

pub(crate) const LANGUAGE: &str = "cuda";

pub(crate) struct CudaToolchain {
    target: Target,
    /// Chosen once, so that a key and its compile agree even if a driver starts in between.
    compiler: OnceLock<Result<Compiler>>,
}

impl CudaToolchain {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, compiler: OnceLock::new() }
    }

    fn compiler(&self) -> Result<&Compiler> {
        self.compiler.get_or_init(|| Compiler::new(self.target)).as_ref().map_err(Clone::clone)
    }
}

impl Toolchain for CudaToolchain {
    fn language(&self) -> &str {
        LANGUAGE
    }

    fn target(&self) -> String {
        self.target.to_string()
    }

    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        self.compiler()?.compile(kernel, source)
    }

    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        Ok(key(source, self.target, self.compiler()?.identity()).map(|key| key.as_bytes().into()))
    }

    fn generate(&self, fused: &FusedLoop) -> Result<Source> {
        // Without FMA contraction, products round as on the CPU, however the loops are fused.
        let options = vec!["--fmad=false".to_owned()];
        Ok(Source { text: fused::source(fused), headers: Vec::new(), options })
    }

    fn needs(&self) -> &'static str {
        "`cuda` source, `ptx` or a `cubin`"
    }
}

/// The cache key of a compilation. `None` if the source may include files that are not in the key.
fn key(source: &Source, target: Target, compiler: &str) -> Option<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    // Prefix each field with its length, so that different splits of one text hash differently.
    let mut field = |text: &str| {
        hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
    };
    field(compiler);
    field(&target.to_string());
    field(&source.text);
    field(&source.headers.len().to_string());
    source.headers.iter().flat_map(|(name, text)| [name, text]).for_each(|text| field(text));
    source.options.iter().for_each(|option| field(option));
    is_self_contained(source).then(|| hasher.finalize())
}

fn is_self_contained(source: &Source) -> bool {
    let is_header = |rest: &str| {
        let name =
            rest.trim_start().strip_prefix(['"', '<']).and_then(|s| s.split_once(['"', '>']));
        name.is_some_and(|(name, _)| source.headers.iter().any(|(known, _)| known == name))
    };
    let texts = source.headers.iter().map(|(_, text)| text).chain([&source.text]);
    let directives = texts.flat_map(|text| text.split('#').skip(1));
    let pre_includes = |o: &String| o.starts_with("-include") || o.starts_with("--pre-include");
    directives.filter_map(|rest| rest.trim_start().strip_prefix("include")).all(is_header)
        && !source.options.iter().any(pre_includes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(text: &str, headers: &[(&str, &str)], options: &[&str]) -> Option<blake3::Hash> {
        let headers = headers.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        let options = options.iter().map(|&option| option.into()).collect();
        super::key(&Source { text: text.into(), headers, options }, Target::Host, "13.0")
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
            super::key(&Source::default(), Target::Host, "12.9"),
            super::key(&Source::default(), Target::Cuda { major: 9, minor: 0 }, "13.0"),
        ];
        assert_eq!(keys.iter().flatten().collect::<std::collections::HashSet<_>>().len(), 8);
    }

    #[test]
    fn unknown_files_give_no_key() {
        assert!(key("#include \"a.h\"\n # include <a.h>", &[("a.h", "")], &[]).is_some());
        assert!(key("#include \"a.h\"", &[("a.h", "#include <b.h>")], &[]).is_none());
        assert!(key("#include NAME", &[], &[]).is_none());
        assert!(key("", &[], &["--pre-include=a.h"]).is_none());
    }
}
