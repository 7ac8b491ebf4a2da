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

/// Returns the `--pre-include` options as directives, and the other options. NVRTC would look for
/// such a header in the working directory first.
pub(crate) fn split_pre_includes(options: &[String]) -> (String, Vec<String>) {
    let mut rest = options.iter();
    let mut directives = String::new();
    let mut others = Vec::new();
    while let Some(option) = rest.next() {
        match value(option, ["--pre-include", "-include"], &mut rest) {
            // No header has such a name, and replacing these keeps the name inside its directive.
            Some(name) => {
                directives += &format!("#include \"{}\"\n", name.replace(['"', '\n', '\r'], "?"))
            }
            None => others.push(option.clone()),
        }
    }
    (directives, others)
}
