//! Declarations of variables, registers and parameters.

use super::expression::{constant, offset};
use super::lexer::{Lexer, Token};
use super::tree::{Number, Pointer, Variable};
use crate::refusal::Result;
use crate::types::{Space, Type};

const MAX_ALIGN: u64 = 4096;
const MAX_BYTES: u64 = 1 << 40;

/// Parses everything after the state space, up to and including the semicolon.
pub(super) fn declarations<'a>(lexer: &mut Lexer<'a>, space: Space) -> Result<Vec<Variable<'a>>> {
    let element = element(lexer, space)?;
    let variables = lexer.commas(|lexer| declarator(lexer, element.clone()))?;
    lexer.expect(";").map(|()| variables)
}

pub(super) fn parameter<'a>(lexer: &mut Lexer<'a>) -> Result<Variable<'a>> {
    let space = match lexer.token {
        Token::Dotted("param") => Space::Parameter,
        Token::Dotted("reg") => Space::Register,
        _ => return Err(lexer.expected("`.param`")),
    };
    lexer.advance()?;
    let element = element(lexer, space)?;
    declarator(lexer, element)
}

/// Parses a declaration's type and alignment, and returns an unnamed variable of one element.
fn element<'a>(lexer: &mut Lexer<'a>, space: Space) -> Result<Variable<'a>> {
    let line = lexer.line;
    let mut ty = None;
    let mut align = 1;
    let mut width = 1;
    let mut is_pointer = false;
    while let Token::Dotted(word) = lexer.token {
        match word {
            "v2" => width = 2,
            "v4" => width = 4,
            "ptr" => is_pointer = true,
            "texref" | "samplerref" | "surfref" => ty = Some(Type::U64),
            "align" | "attribute" => {}
            _ if is_pointer && Space::parse(word).is_some() => {}
            _ => ty = Some(Type::parse(word).ok_or_else(|| lexer.expected("a type"))?),
        }
        lexer.advance()?;
        match word {
            "attribute" => lexer.skip_past(")")?,
            // After `.ptr`, the alignment is that of the pointee, so it is ignored.
            "align" if is_pointer => _ = lexer.number()?,
            "align" => align = lexer.integer()?,
            _ => {}
        }
    }
    if !u64::is_power_of_two(align) || align > MAX_ALIGN {
        return Err(lexer.error(format!("an alignment must be a power of 2, up to {MAX_ALIGN}")));
    }
    let ty = ty.ok_or_else(|| lexer.expected("a type"))?;
    let bytes = ty.bytes() as u64 * width;
    Ok(Variable {
        line,
        name: "",
        space,
        ty,
        align: align.max(bytes),
        bytes,
        count: None,
        is_extern: false,
        numbers: Vec::new(),
        pointers: Vec::new(),
    })
}

fn declarator<'a>(lexer: &mut Lexer<'a>, mut variable: Variable<'a>) -> Result<Variable<'a>> {
    variable.name = lexer.identifier()?;
    if lexer.eat("<")? {
        variable.count = Some(lexer.integer()?);
        lexer.expect(">")?;
    }
    let mut lengths = Vec::new();
    while lexer.eat("[")? {
        lengths.push(if lexer.token == Token::Sign("]") { 0 } else { lexer.integer()? });
        lexer.expect("]")?;
        lexer.check_depth(lengths.len())?;
    }
    let size = variable.ty.bytes() as u64;
    lengths.extend(Some(variable.bytes / size).filter(|&width| width > 1));
    let most = lengths.iter().fold(size, |bytes, &len| bytes.saturating_mul(len.max(1)));
    if most > MAX_BYTES {
        return Err(lexer.error("this array is too large"));
    }
    if lexer.eat("=")? {
        let given = initializer(lexer, &mut variable, &lengths, 0)?;
        if let Some(unknown @ 0) = lengths.first_mut() {
            *unknown = given;
        }
    }
    variable.bytes = lengths.iter().fold(size, |bytes, &len| bytes.saturating_mul(len));
    Ok(variable)
}

/// Reads the values of an array that starts at element `index`, and returns how many there are.
fn initializer<'a>(
    lexer: &mut Lexer<'a>,
    variable: &mut Variable<'a>,
    lengths: &[u64],
    index: u64,
) -> Result<u64> {
    let Some((&len, inner)) = lengths.split_first() else {
        return value(lexer, variable, index).map(|()| 1);
    };
    let stride = inner.iter().product::<u64>();
    let mut given = 0;
    lexer.expect("{")?;
    lexer.list("}", |lexer| {
        if (len > 0 && given == len) || stride == 0 || given * stride > MAX_BYTES {
            return Err(lexer.error("there are more values than elements"));
        }
        given += 1;
        initializer(lexer, variable, inner, index + (given - 1) * stride).map(drop)
    })?;
    Ok(given)
}

fn value<'a>(lexer: &mut Lexer<'a>, variable: &mut Variable<'a>, index: u64) -> Result<()> {
    if let Token::Name(_) = lexer.token {
        variable.pointers.push(pointer(lexer, index, u64::MAX)?);
        return Ok(());
    }
    match constant(lexer)? {
        Number::Integer(mask @ 1..) if lexer.eat("(")? => {
            variable.pointers.push(pointer(lexer, index, mask)?);
            lexer.expect(")")?;
        }
        Number::Integer(0) => {}
        number => variable.numbers.push((index, number.bits(variable.ty))),
    }
    Ok(())
}

/// Parses `name+4` or `generic(name)+4`. The two are equal for the state spaces that an initializer
/// can name.
fn pointer<'a>(lexer: &mut Lexer<'a>, index: u64, mask: u64) -> Result<Pointer<'a>> {
    let mut symbol = lexer.identifier()?;
    if symbol == "generic" && lexer.eat("(")? {
        symbol = lexer.identifier()?;
        lexer.expect(")")?;
    }
    Ok(Pointer { index, symbol, offset: offset(lexer)?, mask })
}
