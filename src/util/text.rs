//! Source and names as users type them, made comparable.

/// Removes a byte order mark and converts all line ends, so that text from any editor compiles, and
/// is cached, alike.
pub(crate) fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

pub(crate) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '$')
}

/// A C++ name with a space only between two words, and with no leading `::`.
pub(crate) fn normal_name(name: &str) -> String {
    let mut normal = String::new();
    for part in name.split_whitespace() {
        if normal.ends_with(is_word) && part.starts_with(is_word) {
            normal.push(' ');
        }
        normal.push_str(part);
    }
    normal.trim_start_matches("::").to_owned()
}
