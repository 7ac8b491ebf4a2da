//! Operands and constant expressions.

use super::lexer::{Lexer, Token};
use super::tree::{Number, Operand};
use crate::refusal::Result;

/// Binary operators, from the loosest to the tightest.
const LEVELS: [&[&str]; 6] = [&["|"], &["^"], &["&"], &["<<", ">>"], &["+", "-"], &["*", "/", "%"]];

pub(super) fn operand<'a>(lexer: &mut Lexer<'a>, depth: usize) -> Result<Operand<'a>> {
    lexer.check_depth(depth)?;
    let inner = |lexer: &mut Lexer<'a>| operand(lexer, depth + 1);
    if lexer.eat("[")? {
        return lexer.list("]", inner).map(Operand::Address);
    }
    if lexer.eat("{")? {
        return lexer.list("}", inner).map(Operand::Vector);
    }
    if lexer.eat("!")? {
        return lexer.identifier().map(Operand::Not);
    }
    if lexer.token == Token::Sign("-") {
        let mut ahead = lexer.clone();
        ahead.advance()?;
        if let Token::Name(_) = ahead.token {
            *lexer = ahead;
            return inner(lexer).map(Box::new).map(Operand::Negated);
        }
    }
    if !matches!(lexer.token, Token::Name(_)) {
        return constant(lexer).map(Operand::Number);
    }
    let name = lexer.identifier()?;
    Ok(match lexer.dotted()? {
        Some(component) => Operand::Component(name, component),
        None if lexer.eat("|")? => Operand::Both(name, lexer.identifier()?),
        None if lexer.eat("[")? => return Err(lexer.error("write an element as `[name+offset]`")),
        None => Operand::Name(name, offset(lexer)?),
    })
}

/// Parses the offset after a name. Returns 0 if there is none.
pub(super) fn offset(lexer: &mut Lexer<'_>) -> Result<u64> {
    if !matches!(lexer.token, Token::Sign("+" | "-")) {
        return Ok(0);
    }
    match constant(lexer)? {
        Number::Integer(offset) => Ok(offset),
        _ => Err(lexer.error("an offset must be an integer")),
    }
}

pub(super) fn constant(lexer: &mut Lexer<'_>) -> Result<Number> {
    binary(lexer, 0, 0)
}

/// Parses an expression whose operators have the precedence `level` or a tighter one.
fn binary(lexer: &mut Lexer<'_>, level: usize, depth: usize) -> Result<Number> {
    let mut left = unary(lexer, depth)?;
    while let Token::Sign(sign) = lexer.token
        && let Some(found) = (level..LEVELS.len()).find(|&it| LEVELS[it].contains(&sign))
    {
        lexer.advance()?;
        let right = binary(lexer, found + 1, depth + 1)?;
        left = apply(sign, left, right).ok_or_else(|| lexer.error("this constant has no value"))?;
    }
    Ok(left)
}

fn unary(lexer: &mut Lexer<'_>, depth: usize) -> Result<Number> {
    lexer.check_depth(depth)?;
    if lexer.eat("(")? {
        let inner = binary(lexer, 0, depth + 1)?;
        return lexer.expect(")").map(|()| inner);
    }
    let Token::Sign(sign @ ("+" | "-" | "~")) = lexer.token else { return lexer.number() };
    lexer.advance()?;
    Ok(match (sign, unary(lexer, depth + 1)?) {
        ("+", number) => number,
        ("-", Number::Integer(n)) => Number::Integer(n.wrapping_neg()),
        ("-", Number::Single(bits)) => Number::Single(bits ^ 1 << 31),
        ("-", Number::Double(x)) => Number::Double(-x),
        (_, Number::Integer(n)) => Number::Integer(!n),
        _ => return Err(lexer.error("`~` needs an integer")),
    })
}

fn apply(sign: &str, left: Number, right: Number) -> Option<Number> {
    let (Number::Integer(a), Number::Integer(b)) = (left, right) else { return None };
    Some(Number::Integer(match sign {
        "|" => a | b,
        "^" => a ^ b,
        "&" => a & b,
        "<<" => a.checked_shl(b.try_into().ok()?)?,
        ">>" => (a as i64).checked_shr(b.try_into().ok()?)? as u64,
        "+" => a.wrapping_add(b),
        "-" => a.wrapping_sub(b),
        "*" => a.wrapping_mul(b),
        "/" => (a as i64).checked_div(b as i64)? as u64,
        _ => a.checked_rem(b)?,
    }))
}
