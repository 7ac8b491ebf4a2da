//! Why PTX does not load.

use std::fmt;

pub(crate) type Result<T> = std::result::Result<T, Refusal>;

/// The error for PTX that does not load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// Whether the fault lies with the PTX or with the interpreter.
    pub reason: Reason,
    /// The line of the PTX, from 1.
    pub line: u32,
    /// What is wrong, in the form that `reason` describes.
    pub message: String,
}

/// The kind of a [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The text is not PTX, or exceeds a limit. The message is a sentence.
    Malformed,
    /// The PTX may be valid on a GPU. The message names the feature that the interpreter lacks.
    Unsupported,
}

impl std::error::Error for Refusal {}

impl Refusal {
    pub(crate) fn malformed(line: u32, message: impl Into<String>) -> Self {
        Self { reason: Reason::Malformed, line, message: message.into() }
    }

    pub(crate) fn unsupported(line: u32, what: impl Into<String>) -> Self {
        Self { reason: Reason::Unsupported, line, message: what.into() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { line, message, .. } = self;
        match self.reason {
            Reason::Malformed => write!(f, "line {line} of the PTX: {message}"),
            Reason::Unsupported => write!(f, "{message}, on line {line} of the PTX"),
        }
    }
}

/// Quotes text from the input for a message, and truncates it to 100 characters.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("`{}...`", &text[..end]),
        None => format!("`{text}`"),
    }
}
