//! HIP C++ as a kernel language.

use std::path::{Component, Path};

use super::LANGUAGE;
use super::hiprtc::Compiler;
use crate::backend::fused::FusedLoop;
use crate::backend::nvidia::{self, compiler};
use crate::backend::{LoopGenerator, Source, Target, Toolchain};
use crate::error::{Error, Result};

/// hipRTC declares what these headers have without being asked, and does not find them.
const BUILT_IN_HEADERS: [&str; 4] =
    ["hip/hip_runtime.h", "hip/hip_fp16.h", "cuda_runtime.h", "cuda_fp16.h"];

pub(crate) struct HipToolchain(pub(crate) Target);

impl Toolchain for HipToolchain {
    fn language(&self) -> &str {
        LANGUAGE
    }

    fn fallback_language(&self) -> Option<&str> {
        Some(nvidia::LANGUAGE)
    }

    fn target(&self) -> String {
        self.0.to_string()
    }

    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        let hiprtc = Compiler::for_target(self.0)?;
        compiler::check_source(source)?;
        source.headers.iter().try_for_each(|(name, _)| check_header_name(name))?;

        let mut options = vec![format!("--offload-arch={}", self.0), "-std=c++17".to_owned()];
        for option in &source.options {
            options.push(translate(option)?.to_owned());
        }
        for folder in &source.include_dirs {
            let unreadable =
                || Error::invalid("include folder", format!("{folder:?} is not UTF-8"));
            options.push(format!("-I{}", folder.to_str().ok_or_else(unreadable)?));
        }
        let is_missing = |name: &&str| source.headers.iter().all(|(given, _)| given != name);
        let empty =
            BUILT_IN_HEADERS.into_iter().filter(is_missing).map(|name| (name.into(), "\n".into()));
        let headers = source.headers.iter().cloned().chain(empty).collect();
        hiprtc.compile(kernel, &Source { options, headers, ..source.clone() })
    }

    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        let identity = &Compiler::for_target(self.0)?.identity;
        if source.options.iter().any(|option| may_name_a_file(option)) {
            return Ok(None);
        }
        Ok(compiler::key(source, &self.target(), identity, &|| &[])
            .map(|key| key.as_bytes().into()))
    }

    fn needs(&self) -> &'static str {
        "`hip` or `cuda` source, or a `code_object`"
    }

    fn loop_generator(&self) -> Option<&dyn LoopGenerator> {
        Some(self)
    }
}

impl LoopGenerator for HipToolchain {
    fn generate(&self, fused: &FusedLoop) -> Result<Source> {
        Ok(compiler::loop_source(fused))
    }
}

/// Returns clang's form of the options that kernels written for NVRTC usually have.
fn translate(option: &str) -> Result<&str> {
    let choices = ["--offload-arch", "--gpu-architecture", "--cuda-gpu-arch", "-arch", "-mcpu"];
    Ok(match option.trim_start_matches('-') {
        _ if choices.iter().any(|choice| option.starts_with(choice)) => {
            let reason =
                format!("{option:?} names an architecture, which on HIP only the target does");
            return Err(Error::invalid("compiler option", reason));
        }
        "fmad=false" => "-ffp-contract=off",
        "fmad=true" => "-ffp-contract=fast",
        "use_fast_math" => "-ffast-math",
        _ => option,
    })
}

/// Whether the option may make clang read a file that the cache's key does not cover. The key follows only `-I`.
fn may_name_a_file(option: &str) -> bool {
    let prefixes = ["-i", "--i", "--sysroot", "--config", "-X", "-Wp,", "@"];
    prefixes.iter().any(|prefix| option.trim_start().starts_with(prefix))
}

/// hipRTC writes each header to a file of that name in a temporary folder, which the name must not leave.
fn check_header_name(name: &str) -> Result<()> {
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !name.is_empty() && Path::new(name).components().all(is_inside) {
        Ok(())
    } else {
        Err(Error::invalid(
            "header",
            format!("on HIP, {name:?} must be a relative path without `..`"),
        ))
    }
}
