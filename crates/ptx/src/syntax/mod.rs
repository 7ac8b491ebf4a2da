//! Parses PTX text into a syntax tree. This module does not interpret instructions.

mod expression;
mod lexer;
mod parser;
pub(super) mod tree;
mod variable;

pub(super) use parser::parse;
