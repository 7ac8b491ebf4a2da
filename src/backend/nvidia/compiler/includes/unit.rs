//! Prepares a source so that NVRTC searches only the folders that the user named.
//!
//! NVRTC looks for a quoted name beside the including file first. It would treat an in-memory text
//! as a file in the working directory, so each such text gets a path in a folder that does not
//! exist.

use super::{Includes, Origin, options};
use crate::backend::Source;
use crate::error::{Error, Result};

/// The path under which NVRTC is given the main source.
pub(crate) const MAIN_FILE: &str = "/gpu-futures-source/kernel.cu";

/// Returns `text` with a directive that gives it `name` in messages and in line information.
pub(crate) fn named(name: &str, text: &str) -> String {
    let name = name.replace(char::is_control, " ").replace('\\', r"\\").replace('"', "\\\"");
    format!("#line 1 \"{name}\"\n{text}")
}

fn forward(path: &str) -> String {
    format!("#include \"{path}\"\n")
}

impl Includes<'_> {
    /// Returns the source to give to NVRTC. Its options do not yet name the folders in
    /// `include_dirs` or the folder of the supplied headers.
    pub(crate) fn unit(&self) -> Result<Source> {
        let Source { text, headers: given, options, .. } = self.source;
        let (pre_includes, options) = options::split_pre_includes(options);
        let mut headers = Vec::new();
        for (index, (name, text)) in given.iter().enumerate() {
            match given[..index].iter().find(|(earlier, _)| earlier == name) {
                Some((_, earlier)) if earlier == text => continue,
                Some(_) => {
                    let reason = format!("two different headers are named {name:?}");
                    return Err(Error::invalid("header", reason));
                }
                None => {}
            }
            let path = MAIN_FILE.replace("kernel.cu", &format!("gpu-futures-header-{index}"));
            headers.extend([(name.clone(), forward(&path)), (path, named(name, text))]);
        }
        // NVRTC uses an in-memory header for every `#include` that spells its name, before it
        // searches any folder. So a cleaned copy may replace a file only if all such lines refer to
        // that file.
        for (spelling, resolutions) in &self.resolutions {
            if let (Some(Origin::Disk(path)), 1) = (resolutions.first(), resolutions.len())
                && let Some((text, path)) = self.cleaned.get(path).zip(path.to_str())
            {
                for header in [(path.to_owned(), text.clone()), (spelling.clone(), forward(path))] {
                    if !headers.iter().any(|(known, _)| *known == header.0) {
                        headers.push(header);
                    }
                }
            }
        }
        let text = pre_includes + &named("kernel.cu", text);
        Ok(Source { text, headers, options, ..self.source.clone() })
    }

    /// Returns advice if `log` has errors from a file with a byte order mark that could not be
    /// replaced by a cleaned copy.
    pub(crate) fn unclean_file_advice(&self, log: &str) -> Option<String> {
        let is_refused = |line: &str| line.contains('\u{feff}');
        let mut ambiguous = self.resolutions.values().filter(|it| it.len() > 1).flatten();
        let path = ambiguous.find_map(|origin| match origin {
            Origin::Disk(path) if self.cleaned.contains_key(path) => Some(path),
            _ => None,
        })?;
        log.lines().any(is_refused).then(|| {
            format!(
                "\n\n{} starts with a byte order mark, which NVRTC refuses, and another header has \
                 the same name. Save it without the mark.",
                path.display()
            )
        })
    }
}
