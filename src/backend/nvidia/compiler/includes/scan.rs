//! Finds every header that a text may name.
//!
//! The scan does not interpret comments, strings or `#if` conditions. It may therefore report a
//! header that the compiler skips, but it cannot miss a header by misreading such constructs.

use crate::util::text::is_word;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Header {
    /// `"name"`, which is looked for beside the including file first.
    Quoted(String),
    /// `<name>`.
    Bracketed(String),
    /// A macro gives the name, so only the compiler can tell which header is meant.
    Computed,
}

/// The ways to spell the `#` of a directive. A comment may stand between it and `include`.
const BEFORE_DIRECTIVE: [&str; 4] = ["#", "%:", "??=", "*/"];

/// Returns the operand of each `#include`, `#include_next` and `__has_include` in `text`.
pub(crate) fn headers(text: &str) -> Vec<Header> {
    let text = text.replace("??/\n", "").replace("\\\n", "");
    // NVIDIA's headers wrap `__has_include` in macros such as `_CCCL_HAS_INCLUDE`.
    let lower = text.to_ascii_lowercase();
    let header = |(start, word): (usize, &str)| {
        let before = &lower[..start];
        let after = &text[start + word.len()..];
        let after = after.strip_prefix("_next").unwrap_or(after);
        if before.ends_with("has_") {
            return operand(skip_blanks(after).strip_prefix('(')?);
        }
        let before = before.trim_end_matches(is_blank);
        let is_directive = BEFORE_DIRECTIVE.iter().any(|sign| before.ends_with(sign));
        if is_directive && !after.starts_with(is_word) { operand(after) } else { None }
    };
    lower.match_indices("include").filter_map(header).collect()
}

fn operand(text: &str) -> Option<Header> {
    let mut chars = skip_blanks(text).lines().next()?.chars();
    let first = chars.next()?;
    let rest = chars.as_str();
    match first {
        '"' => Some(Header::Quoted(rest.split_once('"')?.0.to_owned())),
        '<' => Some(Header::Bracketed(rest.split_once('>')?.0.to_owned())),
        _ => (is_word(first) || first == '\\').then_some(Header::Computed),
    }
}

fn is_blank(c: char) -> bool {
    c != '\n' && (c.is_whitespace() || c == '\0')
}

/// Skips the spaces and block comments at the start of `text`.
fn skip_blanks(mut text: &str) -> &str {
    loop {
        text = text.trim_start_matches(is_blank);
        match text.strip_prefix("/*").and_then(|comment| comment.split_once("*/")) {
            Some((_, rest)) => text = rest,
            None => return text,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_that_nvrtc_accepts_is_found() {
        for text in [
            "#include <a.h>",
            "  #  include<a.h> // \"b.h\"",
            "%:include <a.h>",
            "??=inc??/\nlude <a.h>",
            "#/* one\ntwo */include/**/ /*\n*/<a.h>",
            "#inc\\\nlude \\\n<a\\\n.h>",
            "#include_next <a.h>",
            "#if __has_include ( <a.h> )",
            "#if _CCCL_HAS_INCLUDE(<a.h>)",
            "#if 0\n#error we've moved to src/*.cu\n#endif\n#include <a.h>\n/* */",
            "// #include <a.h>",
        ] {
            assert_eq!(headers(text), [Header::Bracketed("a.h".to_owned())], "{text}");
        }
        assert_eq!(headers("#include \"é>.h\""), [Header::Quoted("é>.h".to_owned())]);
    }

    #[test]
    fn a_macro_is_reported_and_prose_is_not() {
        for text in ["#include NAME", "#include /**/ STR(a.h)", "#if __has_include(NAME)"] {
            assert_eq!(headers(text), [Header::Computed], "{text}");
        }
        for text in ["// We include it.", "#included", "#ifdef __has_include\nint x;", "#include"] {
            assert_eq!(headers(text), [], "{text}");
        }
    }
}
