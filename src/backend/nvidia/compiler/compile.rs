//! Compiling source that was written for `nvcc`, and explaining why it does not compile.

use std::path::PathBuf;

use super::includes::{Includes, supplied};
use super::nesting;
use super::nvrtc::Compiler;
use crate::backend::Source;
use crate::backend::nvidia::image::symbols::Symbols;
use crate::backend::nvidia::image::{NEEDS_LINKING, UNRESOLVED};
use crate::error::{Error, Result};
use crate::util::text::normal_name;
use crate::util::threads;

/// The file in which NVRTC reports the errors of template instances.
const INSTANCES: &str = "__nv_name_map";

/// Fragments of the errors that NVRTC reports for code that only the host can run.
#[rustfmt::skip]
const HOST_CODE: &[&str] = &[
    "not allowed in JIT mode", "device-side kernel launch", UNRESOLVED,
    "does not support exception handling", "identifier \"cuda", "identifier \"cublas",
    "no member \"vector\"", "no member \"string\"",
    "no member \"cout\"", "no member \"cerr\"", "no member \"runtime_error\"",
    "no member \"chrono\"", "no member \"unique_ptr\"", "no member \"shared_ptr\"",
    "no member \"map\"", "no member \"unordered_map\"", "no member \"mutex\"",
    "no member \"ostringstream\"", "no member \"stringstream\"",
];

/// Compiles `source`, and adds advice to the compiler's log if that fails. This blocks the calling
/// thread.
pub(crate) fn compile(compiler: &Compiler, kernel: &str, source: &Source) -> Result<Vec<u8>> {
    check_source(source)?;
    let toolkit = || &compiler.toolkit().folders[..];
    let includes = Includes::find(source, &toolkit);
    let toolkit = if includes.needs_toolkit() { toolkit() } else { &[] };
    let mut unit = includes.unit()?;
    // Headers written for the host, and the supplied headers, do not mark their functions as
    // `__device__`.
    unit.options.push("--device-as-default-execution-space".to_owned());
    let mut attempts = Attempts {
        compiler,
        kernel,
        toolkit,
        needs_folders: includes.needs_folders,
        has_std: includes.has_std && !toolkit.is_empty(),
        supplied: None,
    };

    let log = match attempts.compile_like_nvcc(&unit) {
        Err(Error::Compile { log, .. }) => log,
        other => return other,
    };
    if let Some((name, cause)) = unknown_instance(&log, &source.instances) {
        let others = attempts.compile_like_nvcc(&Source { instances: Vec::new(), ..unit })?;
        return Err(Symbols::read(&others).no_entry(name, &cause));
    }
    let advice = match missing_header(&log) {
        Some(name) => where_we_looked(name, &[&includes.folders, toolkit].concat(), compiler),
        None if needs_linking(&log) => NEEDS_LINKING.to_owned(),
        None if has_host_code(&log) => {
            "\n\nThis looks like host-only code, and NVRTC compiles device code alone. Put it behind \
             `#ifndef __CUDACC_RTC__`, or compile the file with `nvcc --ptx` and load the PTX."
                .to_owned()
        }
        None => String::new(),
    };
    let advice = includes.unclean_file_advice(&log).unwrap_or(advice);
    Err(Error::Compile { kernel: kernel.to_owned(), log: log + &advice })
}

/// Refuses source that would overflow the compiler's stack, and instances that are not names.
pub(crate) fn check_source(source: &Source) -> Result<()> {
    source.instances.iter().try_for_each(|name| check_instance(name))?;
    let mut texts = source.headers.iter().map(|(_, text)| text).chain([&source.text]);
    texts.try_for_each(|text| nesting::check(text, threads::deep_stack()))
}

/// What the attempts to compile one source have in common.
struct Attempts<'a> {
    compiler: &'a Compiler,
    kernel: &'a str,
    toolkit: &'a [PathBuf],
    needs_folders: bool,
    has_std: bool,
    /// The folder of the supplied headers, once an attempt has needed it.
    supplied: Option<supplied::Written>,
}

impl Attempts<'_> {
    /// Files written for `nvcc` use `INFINITY` or `uint32_t` without an include, whereas files
    /// written for NVRTC define those names themselves. No single set of declarations suits both.
    /// So the first attempt adds no declarations, and later attempts add those that `nvcc` makes
    /// implicitly.
    fn compile_like_nvcc(&mut self, unit: &Source) -> Result<Vec<u8>> {
        let mut best = self.compile("", unit);
        let mut prelude = String::new();
        for header in [supplied::IMPLICIT, supplied::IMPLICIT_STD] {
            let Err(Error::Compile { log, .. }) = &best else { break };
            let may_help = match header {
                supplied::IMPLICIT_STD => self.has_std && log.contains("std"),
                _ => errors(log).next().is_some(),
            };
            if !may_help || missing_header(log).is_some() {
                break;
            }
            prelude += &format!("#include <{}{header}>\n", supplied::FOLDER);
            match self.compile(&prelude, unit) {
                Err(Error::Compile { log: next, .. })
                    if errors(&next).count() > errors(log).count() => {}
                next => best = next,
            }
        }
        best
    }

    fn compile(&mut self, prelude: &str, unit: &Source) -> Result<Vec<u8>> {
        if self.supplied.is_none() && (self.needs_folders || !prelude.is_empty()) {
            let refused =
                |error| Error::system("write the supplied headers to a temporary folder", error);
            self.supplied = Some(supplied::write_all().map_err(refused)?);
        }
        let mut options = unit.options.clone();
        let own = unit.include_dirs.iter().map(PathBuf::as_path);
        let toolkit = self.toolkit.iter().map(PathBuf::as_path);
        for folder in own.chain(self.supplied.iter().map(|it| it.path.as_path())).chain(toolkit) {
            let unreadable =
                || Error::invalid("include folder", format!("{folder:?} is not UTF-8"));
            options.push(format!("--include-path={}", folder.to_str().ok_or_else(unreadable)?));
        }
        let text = format!("{prelude}{}", unit.text);
        self.compiler.compile(self.kernel, &Source { text, options, ..unit.clone() })
    }
}

/// Whether the log shows that a kernel calls a function defined in another file, or calls the
/// device runtime to launch a kernel.
fn needs_linking(log: &str) -> bool {
    // The supplied headers declare host functions as variadic templates. In a mangled name, which
    // starts with `_Z`, `IJ` opens the arguments of such a template.
    let is_host_function = |symbol: &str| symbol.starts_with(" '_Z") && symbol.contains("IJ");
    errors(log).filter_map(|line| line.split_once(UNRESOLVED)).any(|(_, it)| !is_host_function(it))
}

fn has_host_code(log: &str) -> bool {
    // NVRTC's error messages do not contain these names, but the source lines that it quotes do.
    ["cub::Device", "thrust::"].iter().any(|name| log.contains(name))
        || errors(log).any(|line| HOST_CODE.iter().any(|words| line.contains(words)))
}

fn errors(log: &str) -> impl Iterator<Item = &str> {
    log.lines().filter(|line| line.contains(" error: ") || line.starts_with("ptxas fatal"))
}

/// Refuses an instance name with characters that would end or continue the `#pragma` into which
/// NVRTC writes the name.
fn check_instance(name: &str) -> Result<()> {
    let is_foreign = |c: char| c.is_control() || matches!(c, '\\' | '"' | '#' | ';');
    if name.is_empty() || name.contains(is_foreign) || name.contains("//") || name.contains("/*") {
        Err(Error::invalid("template instance", format!("{name:?} is not a C++ name")))
    } else {
        Ok(())
    }
}

/// Returns the first template instance that does not exist, with NVRTC's reason, if the log has no
/// other kind of error.
fn unknown_instance<'a>(log: &str, instances: &'a [String]) -> Option<(&'a str, String)> {
    let first = errors(log).next().filter(|_| errors(log).all(|it| it.starts_with(INSTANCES)))?;
    let quoted = errors(log).find_map(|line| line.split_once("Input name expression was:"));
    let spelling = quoted.map(|(_, it)| normal_name(it.trim_matches([' ', '"', '&'])));
    let name = instances.iter().find(|name| Some(normal_name(name)) == spelling);
    let cause = first.split_once(" error: ")?.1;
    Some((name.or(instances.first())?, format!("NVRTC says: {cause}. ")))
}

fn missing_header(log: &str) -> Option<&str> {
    errors(log).find_map(|line| Some(line.split_once("open source file \"")?.1.split_once('"')?.0))
}

fn where_we_looked(name: &str, folders: &[PathBuf], compiler: &Compiler) -> String {
    let mut text = format!(
        "\n\n{name:?} is not among the headers given with `header`, nor among the C and C++ headers \
         that are supplied. The folders searched were:\n  the folder of the including file, if \
         that file is on disk and the name is in quotes\n"
    );
    for folder in folders {
        let note = if folder.is_dir() { "" } else { " (no such folder)" };
        text += &format!("  {}{note}\n", folder.display());
    }
    let toolkit = compiler.toolkit().advice();
    format!("{text}If the header is yours, name its folder with `include_dir`. {toolkit}")
}
