//! Tokens, read one at a time.

use super::tree::Number;
use crate::refusal::{Refusal, Result, quote};

/// How deeply braces and brackets may nest. It bounds the parser's recursion.
pub(super) const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Name(&'a str),
    /// A directive or a modifier, without its dot.
    Dotted(&'a str),
    Number(&'a str),
    /// A string literal, without its quotes.
    Text(&'a str),
    Sign(&'a str),
    End,
}

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    rest: &'a str,
    /// The next token.
    pub(super) token: Token<'a>,
    /// The line that the next token is on.
    pub(super) line: u32,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str) -> Result<Self> {
        let mut lexer = Self { rest: text, token: Token::End, line: 1 };
        lexer.advance().map(|_| lexer)
    }

    /// Returns the next token, and moves past it.
    pub(super) fn advance(&mut self) -> Result<Token<'a>> {
        self.skip_blanks()?;
        let bytes = self.rest.as_bytes();
        let word = |from: usize| from + bytes[from..].iter().take_while(|&&it| is_word(it)).count();
        let (token, len) = match *bytes {
            [] => (Token::End, 0),
            [b'0'..=b'9', ..] => {
                let mut len = word(0);
                if bytes.get(len) == Some(&b'.') {
                    len = word(len + 1);
                }
                let is_decimal = !bytes.get(1).is_some_and(|it| b"xXfFdD".contains(it));
                if is_decimal && matches!(bytes[len - 1..], [b'e' | b'E', b'+' | b'-', ..]) {
                    len = word(len + 1);
                }
                (Token::Number(&self.rest[..len]), len)
            }
            [b'.', next, ..] if is_word(next) => {
                let mut len = word(1);
                while bytes[len..].starts_with(b"::") {
                    len = word(len + 2);
                }
                (Token::Dotted(&self.rest[1..len]), len)
            }
            [start, next, ..] if start == b'%' && is_word(next) => self.name(word(1)),
            [start, ..] if is_word(start) => self.name(word(1)),
            [b'"', ..] => match self.rest[1..].split_once('"') {
                Some((text, _)) if !text.contains('\n') => (Token::Text(text), text.len() + 2),
                _ => return Err(self.error("a string has no end")),
            },
            [b'<', b'<', ..] | [b'>', b'>', ..] => (Token::Sign(&self.rest[..2]), 2),
            [sign, ..] if sign.is_ascii_punctuation() => (Token::Sign(&self.rest[..1]), 1),
            _ => {
                let character = self.rest.chars().next().unwrap_or_default();
                return Err(self.error(format!("{character:?} cannot be in PTX")));
            }
        };
        self.rest = &self.rest[len..];
        Ok(std::mem::replace(&mut self.token, token))
    }

    fn name(&self, len: usize) -> (Token<'a>, usize) {
        (Token::Name(&self.rest[..len]), len)
    }

    fn skip_blanks(&mut self) -> Result<()> {
        loop {
            let len = match self.rest.as_bytes() {
                [b'\n', ..] => {
                    self.line += 1;
                    1
                }
                [blank, ..] if blank.is_ascii_whitespace() => 1,
                [b'/', b'/', ..] => self.rest.find('\n').unwrap_or(self.rest.len()),
                [b'/', b'*', ..] => {
                    let comment = self.rest[2..].split_once("*/");
                    let (comment, _) = comment.ok_or_else(|| self.error("a comment has no end"))?;
                    self.line += comment.matches('\n').count() as u32;
                    comment.len() + 4
                }
                _ => return Ok(()),
            };
            self.rest = &self.rest[len..];
        }
    }

    pub(super) fn error(&self, message: impl Into<String>) -> Refusal {
        Refusal::malformed(self.line, message)
    }

    pub(super) fn expected(&self, what: &str) -> Refusal {
        let found = match self.token {
            Token::End => "the end".to_owned(),
            Token::Dotted(text) => quote(&format!(".{text}")),
            Token::Name(text) | Token::Number(text) | Token::Text(text) | Token::Sign(text) => {
                quote(text)
            }
        };
        self.error(format!("syntax error: expected {what}, but found {found}"))
    }

    pub(super) fn check_depth(&self, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH {
            Err(self.error(format!("this nests more than {MAX_DEPTH} deep")))
        } else {
            Ok(())
        }
    }

    /// Moves past `sign` if it is next.
    pub(super) fn eat(&mut self, sign: &str) -> Result<bool> {
        if self.token == Token::Sign(sign) { self.advance().map(|_| true) } else { Ok(false) }
    }

    pub(super) fn expect(&mut self, sign: &str) -> Result<()> {
        if self.eat(sign)? { Ok(()) } else { Err(self.expected(&quote(sign))) }
    }

    pub(super) fn dotted(&mut self) -> Result<Option<&'a str>> {
        let Token::Dotted(word) = self.token else { return Ok(None) };
        self.advance().map(|_| Some(word))
    }

    pub(super) fn identifier(&mut self) -> Result<&'a str> {
        let Token::Name(name) = self.token else { return Err(self.expected("a name")) };
        self.advance().map(|_| name)
    }

    pub(super) fn number(&mut self) -> Result<Number> {
        let number = if let Token::Number(text) = self.token { parse_number(text) } else { None };
        let number = number.ok_or_else(|| self.expected("a number"))?;
        self.advance().map(|_| number)
    }

    pub(super) fn integer<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let line = self.line;
        let integer =
            if let Number::Integer(n) = self.number()? { n.try_into().ok() } else { None };
        integer.ok_or_else(|| Refusal::malformed(line, "this is too large, or not an integer"))
    }

    /// One or more items with commas between them.
    pub(super) fn commas<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",")? {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Any number of items with commas between them, and then `close`.
    pub(super) fn list<T>(
        &mut self,
        close: &str,
        item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let items = if self.token == Token::Sign(close) { Vec::new() } else { self.commas(item)? };
        self.expect(close).map(|()| items)
    }

    /// Moves past the next `sign`.
    pub(super) fn skip_past(&mut self, sign: &str) -> Result<()> {
        while self.token != Token::Sign(sign) && self.token != Token::End {
            self.advance()?;
        }
        self.expect(sign)
    }
}

fn parse_number(text: &str) -> Option<Number> {
    let integer = |digits: &str, radix| {
        let digits = digits.strip_suffix(['U', 'u']).unwrap_or(digits);
        u64::from_str_radix(digits, radix).ok()
    };
    match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => integer(&text[2..], 16).map(Number::Integer),
        [b'0', b'b' | b'B', ..] => integer(&text[2..], 2).map(Number::Integer),
        [b'0', b'f' | b'F', ..] => u32::from_str_radix(&text[2..], 16).ok().map(Number::Single),
        [b'0', b'd' | b'D', ..] => integer(&text[2..], 16).map(f64::from_bits).map(Number::Double),
        _ if text.contains(['.', 'e', 'E']) => text.parse().ok().map(Number::Double),
        [b'0', ..] => integer(text, 8).map(Number::Integer),
        _ => integer(text, 10).map(Number::Integer),
    }
}
