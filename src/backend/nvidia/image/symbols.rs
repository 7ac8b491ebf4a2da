//! The kernels and variables of an image, by the names that C++ gives them.

use cpp_demangle::DemangleOptions;
use elf::abi::{ELFMAGIC, EM_AMDGPU, SHN_UNDEF, STT_FUNC, STT_OBJECT};

use super::ptx::Outline;
use crate::error::{Error, Result};
use crate::util::text::{is_word, normal_name};

/// In a cubin, the flag of a function that is a kernel.
const STO_CUDA_ENTRY: u8 = 0x10;
/// The symbol type of a variable in a relocatable cubin, or in a cubin from an older release.
const STT_CUDA_OBJECT: u8 = 13;
/// The name prefixes of the variables that the compiler or the toolkit's headers create.
const INTERNAL: [&str; 9] =
    ["$", ".", "__unnamed", "__cudart", "__hip", "__nv", "nv::target::", "cuda::", "thrust::"];
/// The prefix of the lines that are appended to an image to give the symbols of template instances.
const INSTANCE: &str = "\n// gpu-futures instance ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SymbolType {
    Kernel,
    Variable,
}

pub(crate) struct Symbols {
    /// The image's kernels and variables. This is `None` for a fat binary, whose parts are
    /// compressed.
    listed: Option<Vec<(SymbolType, String)>>,
    /// The symbols of the variables in constant memory, which no kernel can write.
    constants: Vec<String>,
    /// The name of each template instance as the user wrote it, with its symbol. That name may
    /// differ from the demangled symbol, as `twice<uint32_t>` does.
    instances: Vec<(String, String)>,
}

/// Appends the symbol of a template instance to `image`, so that the symbol is still known when the
/// image comes from the cache or from `compile`. In PTX the added line is a comment, and in a cubin
/// the driver does not read past the tables.
pub(crate) fn append_instance(image: &mut Vec<u8>, name: &str, symbol: &str) {
    let terminator = if image.starts_with(&ELFMAGIC) { None } else { image.pop_if(|it| *it == 0) };
    image.extend(format!("{INSTANCE}{symbol} {name}").bytes().chain(terminator));
}

impl Symbols {
    pub(crate) fn read(image: &[u8]) -> Self {
        let mut constants = Vec::new();
        let mut listed = if image.starts_with(&ELFMAGIC) {
            of_cubin(image, &mut constants)
        } else {
            str::from_utf8(image).ok().map(|ptx| of_ptx(ptx, &mut constants))
        };
        if let Some(list) = &mut listed {
            let is_internal = |name: &str| INTERNAL.iter().any(|start| name.starts_with(start));
            list.retain(|(kind, it)| {
                *kind == SymbolType::Kernel || !is_internal(&demangle(it, false))
            });
        }
        let instance = |line: &[u8]| {
            let text = str::from_utf8(line).ok()?.strip_prefix(INSTANCE.trim_start())?;
            let (symbol, name) = text.trim_end_matches('\0').split_once(' ')?;
            Some((normal_name(name), symbol.to_owned()))
        };
        let lines = image.rsplit(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        Self { listed, constants, instances: lines.map_while(instance).collect() }
    }

    pub(crate) fn may_have_variables(&self) -> bool {
        self.listed.is_none() || self.all(SymbolType::Variable).next().is_some()
    }

    /// The symbols of the variables that kernels can write, unless the image cannot be listed.
    pub(crate) fn writable(&self) -> Option<impl Iterator<Item = &str>> {
        let is_writable = |symbol: &&str| !self.constants.iter().any(|it| it == symbol);
        self.listed.as_ref().map(|_| self.all(SymbolType::Variable).filter(is_writable))
    }

    fn all(&self, kind: SymbolType) -> impl Iterator<Item = &str> {
        let listed = self.listed.iter().flatten();
        listed.filter(move |(it, _)| *it == kind).map(|(_, symbol)| symbol.as_str())
    }

    /// Returns the symbol to ask the driver for. A name that matches no listed symbol is returned
    /// unchanged.
    pub(crate) fn resolve<'a>(&'a self, kind: SymbolType, name: &'a str) -> Result<&'a str> {
        let normal = normal_name(name);
        let instances = self.instances.iter().filter(|(known, _)| *known == normal);
        let mut exact = instances.map(|(_, symbol)| symbol.as_str());
        if let Some(symbol) = exact.next().or_else(|| self.all(kind).find(|it| *it == normal)) {
            return Ok(symbol);
        }
        let has_parameters = normal.ends_with(')');
        let matching = |form: fn(&str) -> String| -> Vec<_> {
            let wanted = form(&normal);
            self.all(kind).filter(|it| form(&demangle(it, has_parameters)) == wanted).collect()
        };
        let exact = matching(normal_name);
        match (if exact.is_empty() { matching(loose_name) } else { exact })[..] {
            [] => Ok(name),
            [symbol] => Ok(symbol),
            ref several => {
                let mut candidates: Vec<_> = several.iter().map(|it| demangle(it, true)).collect();
                candidates.sort();
                Err(Error::Ambiguous { name: name.to_owned(), candidates })
            }
        }
    }

    /// Returns the names of all symbols of this kind, in alphabetical order. Overloaded names
    /// include their parameters.
    pub(crate) fn names(&self, kind: SymbolType) -> Vec<String> {
        let mut all: Vec<_> = self.all(kind).map(|it| (demangle(it, false), it)).collect();
        all.sort();
        let overloads = all.chunk_by(|a, b| a.0 == b.0);
        let names = overloads.flat_map(|same| same.iter().map(|it| demangle(it.1, same.len() > 1)));
        let mut names: Vec<_> = names.collect();
        names.sort();
        names
    }

    /// Returns the error for a kernel that the image lacks. `cause` must be empty or consist of
    /// whole sentences.
    pub(crate) fn no_entry(&self, name: &str, cause: &str) -> Error {
        const RULES: &str = "Give a kernel's whole C++ name, or its plain one if it is \
            `extern \"C\"`. A template has only the instances that the source or the builder names.";
        let known = self.names(SymbolType::Kernel);
        let advice = if self.listed.is_none() {
            format!(
                "{cause}A fat binary's entry points cannot be listed, so its kernels must be \
                 `extern \"C\"`, or be requested by their mangled names."
            )
        } else if known.is_empty() {
            format!("{cause}The code has no entry points. {RULES}")
        } else {
            format!("{cause}{RULES}")
        };
        Error::EntryNotFound { kernel: name.to_owned(), known, advice }
    }
}

/// Removes the words that source code and a demangled symbol write differently, so that
/// `const unsigned* __restrict__` matches `unsigned int const*`.
fn loose_name(name: &str) -> String {
    let mut loose = String::new();
    let mut previous = "";
    for piece in name.split_inclusive(|c| !is_word(c)) {
        let (word, rest) = piece.split_at(piece.find(|c| !is_word(c)).unwrap_or(piece.len()));
        match (previous, word) {
            (_, "const" | "__restrict__") | ("unsigned" | "short" | "long", "int") => {}
            _ => loose.push_str(word),
        }
        loose.push_str(rest);
        previous = if rest == " " { word } else { "" };
    }
    normal_name(&loose)
}

/// Returns the name as source code would spell it, without the namespaces that the compiler
/// generates.
fn demangle(symbol: &str, with_parameters: bool) -> String {
    let options = DemangleOptions::new().no_return_type().hide_expression_literal_types();
    let options = if with_parameters { options } else { options.no_params() };
    let parsed = cpp_demangle::Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    let Some(name) = parsed.and_then(|it| it.demangle_with_options(&options).ok()) else {
        return symbol.to_owned();
    };
    let name = name.replace("(anonymous namespace)::", "");
    match name.split_once("::") {
        Some((first, rest)) if first.starts_with("_INTERNAL_") => rest.to_owned(),
        _ => name,
    }
}

/// Lists the kernels and variables of a cubin or of AMD's code object, and adds the constant variables to `constants` too.
fn of_cubin(image: &[u8], constants: &mut Vec<String>) -> Option<Vec<(SymbolType, String)>> {
    let file = elf::ElfBytes::<elf::endian::AnyEndian>::minimal_parse(image).ok()?;
    let (symbols, names) = file.symbol_table().ok()??;
    let (sections, section_names) = file.section_headers_with_strtab().ok()?;
    let section_name = |index: u16| {
        let section = sections?.get(index.into()).ok()?;
        section_names?.get(section.sh_name as usize).ok()
    };
    let defined = symbols.iter().filter(|symbol| symbol.st_shndx != SHN_UNDEF);
    let listed = defined.filter_map(|symbol| {
        let name = names.get(symbol.st_name as usize).ok()?;
        let (kind, name) = match (symbol.st_symtype(), name.strip_suffix(".kd")) {
            // In a code object, a kernel has a descriptor that is named after it.
            (STT_OBJECT, Some(kernel)) if file.ehdr.e_machine == EM_AMDGPU => {
                (SymbolType::Kernel, kernel)
            }
            (STT_FUNC, _) if symbol.st_other & STO_CUDA_ENTRY != 0 => (SymbolType::Kernel, name),
            (STT_OBJECT | STT_CUDA_OBJECT, _) => (SymbolType::Variable, name),
            _ => return None,
        };
        let name = name.to_owned();
        if section_name(symbol.st_shndx)
            .is_some_and(|it| it.starts_with(".nv.constant") || it == ".rodata")
        {
            constants.push(name.clone());
        }
        Some((kind, name))
    });
    Some(listed.collect())
}

/// Like [`of_cubin`], for PTX.
fn of_ptx(ptx: &str, constants: &mut Vec<String>) -> Vec<(SymbolType, String)> {
    let Outline { kernels, variables, .. } = Outline::scan(ptx);
    let mut listed =
        Vec::from_iter(kernels.into_keys().map(|name| (SymbolType::Kernel, name.to_owned())));
    for (name, variable) in variables {
        listed.push((SymbolType::Variable, name.to_owned()));
        if variable.is_constant {
            constants.push(name.to_owned());
        }
    }
    listed
}
