//! The options of NVRTC that name files.

use std::slice::Iter;

/// Returns the value of `option` if it has one of these names. NVRTC accepts `-Ix`, `-I x`, `-I=x`,
/// `--long=x`, and either name with the value as the next option.
fn value<'a>(option: &'a str, names: [&str; 2], rest: &mut Iter<'a, String>) -> Option<&'a str> {
    match names.into_iter().find_map(|name| option.strip_prefix(name))? {
        "" => rest.next().map(String::as_str),
        value => Some(value.strip_prefix('=').unwrap_or(value).trim_start()),
    }
}

pub(crate) fn include_paths(options: &[String]) -> impl Iterator<Item = &str> {
    let mut rest = options.iter();
    let mut paths = Vec::new();
    while let Some(option) = rest.next() {
        paths.extend(value(option, ["--include-path", "-I"], &mut rest));
    }
    paths.into_iter()
}

/// Returns the `--pre-include` options as `#include` directives, and the other options unchanged.
/// Given the option itself, NVRTC would look for the header in the working directory first.
pub(crate) fn split_pre_includes(options: &[String]) -> (String, Vec<String>) {
    let mut rest = options.iter();
    let mut directives = String::new();
    let mut others = Vec::new();
    while let Some(option) = rest.next() {
        match value(option, ["--pre-include", "-include"], &mut rest) {
            // Quotes and line ends are replaced, so that the name cannot end its directive. No real
            // header has them in its name.
            Some(name) => {
                directives += &format!("#include \"{}\"\n", name.replace(['"', '\n', '\r'], "?"))
            }
            None => others.push(option.clone()),
        }
    }
    (directives, others)
}
