//! Refuses source that nests so deeply that NVRTC would overflow its stack and end the process.

use crate::error::{Error, Result};
use crate::util::text::is_word;

/// The stack space that is budgeted for each open bracket. NVRTC 13.0 uses about half as much.
const BRACKET_BYTES: usize = 16 << 10;
/// The stack space that is budgeted for each `else`, whose statement is nested in the preceding
/// `if`.
const ELSE_BYTES: usize = 4 << 10;

/// Refuses `text` if compiling it may need more than `stack` bytes of stack. Comments and strings
/// count as code, and macros are not expanded.
pub(crate) fn check(text: &str, stack: usize) -> Result<()> {
    // `chain` is the length of the current `else` chain inside the innermost open bracket.
    // `outer_chains` has that length for each enclosing level.
    let mut chain = 0;
    let mut outer_chains = Vec::new();
    let mut needed = 0;
    let mut previous_word = "";
    let mut follows_bracket = false;
    for piece in text.split_inclusive(|c| !is_word(c)) {
        let word = piece.trim_end_matches(|c| !is_word(c));
        match word {
            // A statement is nested in the `if` before it, both after `else` and after a condition.
            _ if word == "else" || (word == "if" && follows_bracket) => {
                chain += 1;
                needed += ELSE_BYTES;
            }
            "if" if previous_word != "else" => needed -= ELSE_BYTES * std::mem::take(&mut chain),
            _ => {}
        }
        if !word.is_empty() {
            previous_word = word;
        }
        if !piece.trim().is_empty() {
            follows_bracket = piece.ends_with(')');
        }
        if piece.ends_with(['(', '[', '{']) {
            outer_chains.push(std::mem::take(&mut chain));
            needed += BRACKET_BYTES;
        } else if piece.ends_with([')', ']', '}'])
            && let Some(outer) = outer_chains.pop()
        {
            needed -= BRACKET_BYTES + ELSE_BYTES * std::mem::replace(&mut chain, outer);
        }
        if needed > stack {
            let reason = format!(
                "it nests deeper than {} brackets or {} `else if`s, which the compiler's stack has no \
                 room for; flatten it, or raise `ulimit -s` above {} KiB",
                stack / BRACKET_BYTES,
                stack / ELSE_BYTES,
                stack >> 10,
            );
            return Err(Error::invalid("CUDA C source", reason));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_open_counts() {
        let fits = |text: String| check(&text, 10 * BRACKET_BYTES).is_ok();
        let brackets = |depth| "f(".repeat(depth) + &")".repeat(depth);
        assert!(fits(brackets(10).repeat(100)) && !fits(brackets(11)));
        let chain = |len| "if (a) {} else ".repeat(len) + "b;\n";
        assert!(fits(chain(36).repeat(100)) && !fits(chain(41)));
        assert!(!fits("if (a) if (b) c; else d; else ".repeat(20)));
        assert!(fits("if (a) if (b) c(); ".repeat(100)) && !fits("if (a) ".repeat(50)));
        assert!(fits("))) elsewhere ".repeat(100)));
    }
}
