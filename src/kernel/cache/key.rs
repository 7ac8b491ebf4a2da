//! What makes two compiles the same.

use crate::backend::Target;
use crate::backend::cuda::nvrtc::Source;

pub(super) type Key = blake3::Hash;

/// The key of a compile, unless it may read files that we do not know.
pub(super) fn of(source: &Source, target: Target, compiler: &str) -> Option<Key> {
    let mut hasher = blake3::Hasher::new();
    // Each with its length, so that text cannot move from one field to the next unnoticed.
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

    fn key(text: &str, headers: &[(&str, &str)], options: &[&str]) -> Option<Key> {
        let headers = headers.iter().map(|&(name, text)| (name.into(), text.into())).collect();
        let options = options.iter().map(|&option| option.into()).collect();
        of(&Source { text: text.into(), headers, options }, Target::Host, "13.0")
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
            of(&Source::default(), Target::Host, "12.9"),
            of(&Source::default(), Target::Cuda { major: 9, minor: 0 }, "13.0"),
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
