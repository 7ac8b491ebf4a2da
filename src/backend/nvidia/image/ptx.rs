//! Lists what PTX text declares.
//!
//! This is not a parser. The driver accepts instructions that the crate's own parser does not know,
//! so the scan reads only declarations and skips everything else.

use std::collections::BTreeMap;

use crate::util::text::is_word;

/// The declarations of one PTX module.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Outline<'a> {
    /// The architecture in the `.target` directive, such as `sm_90a`.
    pub(crate) target: Option<&'a str>,
    /// The kernels, by symbol.
    pub(crate) kernels: BTreeMap<&'a str, Kernel>,
    /// The global and constant variables, by symbol.
    pub(crate) variables: BTreeMap<&'a str, Variable>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Kernel {
    /// Whether the kernel's body has a `call` instruction.
    pub(crate) calls_functions: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Variable {
    pub(crate) is_constant: bool,
}

impl<'a> Outline<'a> {
    /// Finds the declarations in `ptx`. A declaration is a directive, then attributes that start
    /// with a dot or a digit, and then the name. An instruction such as `ld.global.u32` is one
    /// word, so its state space is not mistaken for a directive.
    pub(crate) fn scan(ptx: &'a str) -> Self {
        let mut outline = Self::default();
        // The directive whose name has not come yet.
        let mut directive = None;
        let mut current_kernel = None;
        let mut previous = "";
        for word in words(ptx) {
            match word {
                ".target" | ".entry" => directive = Some(word),
                ".func" => current_kernel = None,
                // After `.ptr`, a state space says where a parameter points, and declares nothing.
                ".global" | ".const" if previous != ".ptr" => directive = Some(word),
                "call" | "call.uni" => {
                    if let Some(name) = current_kernel {
                        outline.kernels.insert(name, Kernel { calls_functions: true });
                    }
                }
                _ if word.starts_with(|c: char| c == '.' || c.is_ascii_digit()) => {}
                name => match directive.take() {
                    Some(".target") => outline.target = Some(name),
                    Some(".entry") => {
                        // A kernel may be declared again after its definition.
                        outline.kernels.entry(name).or_default();
                        current_kernel = Some(name);
                    }
                    Some(space) => {
                        outline.variables.insert(name, Variable { is_constant: space == ".const" });
                    }
                    None => {}
                },
            }
            previous = word;
        }
        outline
    }
}

/// The words of `text` that are outside comments and strings. A word may contain dots.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    const SKIPPED: [(&str, &str); 3] = [("//", "\n"), ("/*", "*/"), ("\"", "\"")];
    let is_in_word = |c: char| is_word(c) || c == '.';
    std::iter::from_fn(move || {
        loop {
            let first = text.chars().next()?;
            if is_in_word(first) {
                let end = text.find(|c| !is_in_word(c)).unwrap_or(text.len());
                let word = &text[..end];
                text = &text[end..];
                return Some(word);
            }
            text = match SKIPPED.iter().find(|(start, _)| text.starts_with(start)) {
                Some((start, end)) => text[start.len()..].split_once(end)?.1,
                None => &text[first.len_utf8()..],
            };
        }
    })
}

#[cfg(test)]
mod tests {
    use super::{Kernel, Outline, Variable};

    #[test]
    fn only_declarations_are_listed() {
        let outline = Outline::scan(
            r#"
            .target sm_90a, debug
            .file 1 "/tmp// .entry in_a_string"
            /* .entry in_a_comment()
               .global .u32 also_in_it; */
            .const .align 4 .b8 table[8]; // .global .u32 behind_it;
            .visible .entry quiet(.param .u64 .ptr .global .align 1 pointer) { ld.global.u32 %r1, [x]; }
            .func helper() { call.uni vprintf; }
            .visible .entry loud() { @%p1 call helper; }
            .extern .entry loud();
            .global .u32 total;"#,
        );
        let expected = Outline {
            target: Some("sm_90a"),
            kernels: [
                ("quiet", Kernel { calls_functions: false }),
                ("loud", Kernel { calls_functions: true }),
            ]
            .into(),
            variables: [
                ("table", Variable { is_constant: true }),
                ("total", Variable { is_constant: false }),
            ]
            .into(),
        };
        assert_eq!(outline, expected);
    }
}
