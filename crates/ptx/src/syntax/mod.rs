//! From text to a tree. Nothing here knows what an instruction means.

mod expression;
mod lexer;
mod parser;
pub(super) mod tree;
mod variable;

pub(super) use parser::parse;
