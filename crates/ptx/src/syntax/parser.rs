//! Modules, functions and statements.

use super::expression::{offset, operand};
use super::lexer::{Lexer, Token};
use super::tree::{Function, Instruction, Operand, Position, Statement, Unit, Variable};
use super::variable::{declarations, parameter};
use crate::refusal::{Refusal, Result, quote};
use crate::types::Space;

const MAX_BYTES: usize = 32 << 20;

pub(crate) fn parse(image: &[u8]) -> Result<Unit<'_>> {
    let lexer = &mut Lexer::new(text(image)?)?;
    let (version, target) = header(lexer)?;
    let mut unit = Unit { version, target, ..Unit::default() };
    let mut is_extern = false;
    while lexer.token != Token::End {
        let line = lexer.line;
        let directive = lexer.dotted()?.ok_or_else(|| lexer.expected("a directive"))?;
        match (directive, Space::parse(directive)) {
            ("visible" | "weak" | "common" | "extern", _) => {}
            ("entry" | "func", _) => unit.functions.push(function(lexer, directive == "entry")?),
            ("file", _) => unit.files.push(file(lexer)?),
            // Sections hold only data for debuggers.
            ("section", _) => lexer.skip_past("}")?,
            ("pragma", _) => lexer.skip_past(";")?,
            ("address_size", _) => match lexer.integer()? {
                64u32 => {}
                bits => return Err(Refusal::unsupported(line, format!("{bits}-bit addresses"))),
            },
            (_, Some(space @ (Space::Global | Space::Constant | Space::Shared))) => {
                let variables = declarations(lexer, space)?.into_iter();
                unit.variables.extend(variables.map(|it| Variable { is_extern, ..it }));
            }
            _ => return Err(unknown(line, directive)),
        }
        is_extern = directive == "extern";
    }
    Ok(unit)
}

fn text(image: &[u8]) -> Result<&str> {
    let line_at = |at: usize| 1 + image[..at].iter().filter(|&&it| it == b'\n').count() as u32;
    if image.len() > MAX_BYTES {
        let message = format!("the text exceeds the limit of {} MiB", MAX_BYTES >> 20);
        return Err(Refusal::malformed(line_at(MAX_BYTES), message));
    }
    let text = str::from_utf8(image)
        .map_err(|error| Refusal::malformed(line_at(error.valid_up_to()), "this is not UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\0'))
}

fn unknown(line: u32, directive: &str) -> Refusal {
    Refusal::unsupported(line, format!("the directive {}", quote(&format!(".{directive}"))))
}

/// Parses the header, and returns the version and the target. Any are accepted, because each
/// instruction is accepted or refused individually.
fn header<'a>(lexer: &mut Lexer<'a>) -> Result<(&'a str, &'a str)> {
    let directive = |lexer: &mut Lexer<'_>, name| {
        if lexer.token == Token::Dotted(name) {
            lexer.advance().map(drop)
        } else {
            Err(lexer.expected(&format!("`.{name}`")))
        }
    };
    directive(lexer, "version")?;
    let Token::Number(version) = lexer.token else { return Err(lexer.expected("a number")) };
    lexer.number()?;
    directive(lexer, "target")?;
    Ok((version, lexer.commas(Lexer::identifier)?[0]))
}

fn file<'a>(lexer: &mut Lexer<'a>) -> Result<(u32, &'a str)> {
    let number = lexer.integer()?;
    let Token::Text(path) = lexer.token else { return Err(lexer.expected("a file's name")) };
    lexer.advance()?;
    // Skip the file's timestamp and size.
    while lexer.eat(",")? {
        lexer.number()?;
    }
    Ok((number, path))
}

fn function<'a>(lexer: &mut Lexer<'a>, is_entry: bool) -> Result<Function<'a>> {
    let parameters = |lexer: &mut Lexer<'a>| {
        if lexer.eat("(")? { lexer.list(")", parameter) } else { Ok(Vec::new()) }
    };
    let line = lexer.line;
    let results = parameters(lexer)?;
    let name = lexer.identifier()?;
    let parameters = parameters(lexer)?;
    let mut directives = Vec::new();
    while let Some(directive) = lexer.dotted()? {
        match lexer.token {
            _ if directive == "pragma" => lexer.skip_past(";")?,
            Token::Number(_) => directives.push((directive, lexer.commas(Lexer::integer)?)),
            _ => directives.push((directive, Vec::new())),
        }
    }
    let body = if lexer.eat(";")? { None } else { Some(body(lexer)?) };
    Ok(Function { line, name, is_entry, results, parameters, directives, body })
}

fn body<'a>(lexer: &mut Lexer<'a>) -> Result<Vec<Statement<'a>>> {
    lexer.expect("{")?;
    let mut body = Vec::new();
    let mut depth = 0;
    loop {
        if lexer.eat("{")? {
            depth += 1;
            lexer.check_depth(depth)?;
            body.push(Statement::Open);
        } else if lexer.eat("}")? {
            let Some(outer) = depth.checked_sub(1) else { return Ok(body) };
            depth = outer;
            body.push(Statement::Close);
        } else if !lexer.eat(";")? {
            statement(lexer, &mut body)?;
        }
    }
}

fn statement<'a>(lexer: &mut Lexer<'a>, body: &mut Vec<Statement<'a>>) -> Result<()> {
    let line = lexer.line;
    if let Some(directive) = lexer.dotted()? {
        match (directive, Space::parse(directive)) {
            ("loc", _) => body.push(location(lexer)?),
            ("pragma", _) => lexer.skip_past(";")?,
            (_, Some(space)) => {
                let variables = declarations(lexer, space)?.into_iter();
                body.extend(variables.map(|it| Statement::Variable(Box::new(it))));
            }
            _ => return Err(unknown(line, directive)),
        }
        return Ok(());
    }
    let guard = if !lexer.eat("@")? {
        None
    } else if lexer.eat("!")? {
        Some(Operand::Not(lexer.identifier()?))
    } else {
        Some(Operand::Name(lexer.identifier()?, 0))
    };
    let Token::Name(name) = lexer.token else { return Err(lexer.expected("an instruction")) };
    lexer.advance()?;
    if guard.is_some() || !lexer.eat(":")? {
        body.push(Statement::Instruction(instruction(lexer, line, guard, name)?));
        return Ok(());
    }
    match lexer.token {
        // These declarations are skipped, because each call is checked at run time against the
        // function that it reaches.
        Token::Dotted("callprototype" | "calltargets") => lexer.skip_past(";")?,
        Token::Dotted("branchtargets") => {
            lexer.advance()?;
            body.push(Statement::Targets { name, labels: lexer.list(";", Lexer::identifier)? });
        }
        _ => body.push(Statement::Label { line, name }),
    }
    Ok(())
}

fn instruction<'a>(
    lexer: &mut Lexer<'a>,
    line: u32,
    guard: Option<Operand<'a>>,
    opcode: &'a str,
) -> Result<Instruction<'a>> {
    let mut modifiers = Vec::new();
    while let Some(modifier) = lexer.dotted()? {
        modifiers.push(modifier);
    }
    let operands = lexer.list(";", |lexer| {
        if opcode == "call" && lexer.eat("(")? {
            lexer.list(")", |lexer| operand(lexer, 1)).map(Operand::List)
        } else {
            operand(lexer, 0)
        }
    })?;
    Ok(Instruction { line, guard, opcode, modifiers, operands })
}

/// `.loc 2 261 5, function_name $L__info_string0, inlined_at 1 12 2`
fn location<'a>(lexer: &mut Lexer<'a>) -> Result<Statement<'a>> {
    let position = |lexer: &mut Lexer<'_>| -> Result<Position> {
        Ok([lexer.integer()?, lexer.integer()?, lexer.integer()?])
    };
    let at = position(lexer)?;
    let mut inlined_at = None;
    while lexer.eat(",")? {
        if lexer.identifier()? == "inlined_at" {
            inlined_at = Some(position(lexer)?);
        } else {
            lexer.advance()?;
            offset(lexer)?;
        }
    }
    Ok(Statement::Location { at, inlined_at })
}
