//! Normalizes source code and names that users type, so that they can be compared.

/// Removes a byte order mark and converts all line ends to `\n`, so that the same text from any
/// editor compiles the same way and has the same cache key.
pub(crate) fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

pub(crate) fn is_word(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '$')
}

/// Normalizes a C++ name. Removes a leading `::`, and all whitespace except for one space between
/// two words.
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
