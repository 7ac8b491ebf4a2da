//! `printf`. As on a GPU, the host's C library formats each value.

use std::ffi::{CString, c_char, c_int, c_longlong};

use super::fault::Result;
use super::registers::Value;
use super::suspects::Effect;
use super::turn::Turn;

/// The most bytes that are read of a string, and that one conversion prints.
const MAX_BYTES: usize = 1 << 16;

#[cfg_attr(target_env = "msvc", link(name = "legacy_stdio_definitions"))]
unsafe extern "C" {
    fn snprintf(to: *mut c_char, len: usize, format: *const c_char, ...) -> c_int;
}

/// A conversion specification, such as `%-8.3f`.
struct Conversion {
    flags: String,
    width: i32,
    /// The precision, which is negative if none is given.
    precision: i32,
    /// The size of an integer argument, in bytes.
    size: usize,
    letter: u8,
}

enum Datum {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Text(Vec<u8>),
}

/// A cursor over the arguments of one `printf` call. Each argument is aligned to its size.
struct Values {
    start: Value,
    offset: u64,
    count: u64,
    lane: usize,
}

impl Turn<'_> {
    /// Prints for one lane. Returns the number of arguments read, as CUDA's `printf` does.
    pub(super) fn printf(&mut self, format: Value, start: Value, lane: usize) -> Result<u64> {
        if format.bits == 0 {
            return Ok(u64::MAX);
        }
        let format = self.string(format, usize::MAX, lane)?;
        let mut rest = &format[..];
        let mut output = Vec::new();
        let values = &mut Values { start, offset: 0, count: 0, lane };
        while let Some(at) = rest.iter().position(|&byte| byte == b'%') {
            output.extend(&rest[..at]);
            let whole = &rest[at..];
            rest = &whole[1..];
            let conversion = self.conversion(&mut rest, values)?;
            match self.datum(&conversion, values)? {
                Some(datum) => output.extend(conversion.apply(datum)),
                None if conversion.letter == b'%' => output.push(b'%'),
                None => output.extend(&whole[..whole.len() - rest.len()]),
            }
            if output.len() > MAX_BYTES {
                (self.launch.settings.print)(&std::mem::take(&mut output));
            }
        }
        output.extend(rest);
        (self.launch.settings.print)(&output);
        Ok(values.count)
    }

    /// Reads a C string, up to `most` bytes.
    pub(super) fn string(&mut self, pointer: Value, most: usize, lane: usize) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < most.min(MAX_BYTES) {
            match self.load_printed(pointer, text.len() as u64, 1, lane)? {
                0 => break,
                byte => text.push(byte as u8),
            }
        }
        Ok(text)
    }

    fn load_printed(
        &mut self,
        pointer: Value,
        offset: u64,
        size: usize,
        lane: usize,
    ) -> Result<u64> {
        let Value { bits, suspect, .. } = self.load_one(pointer, offset, size, lane)?;
        self.rely_on_value(suspect, Effect::Print).map(|()| bits)
    }

    fn next_value(&mut self, values: &mut Values, size: usize) -> Result<u64> {
        let offset = values.offset.next_multiple_of(size as u64);
        (values.offset, values.count) = (offset + size as u64, values.count + 1);
        self.load_printed(values.start, offset, size, values.lane)
    }

    /// Reads what follows a `%`.
    fn conversion(&mut self, rest: &mut &[u8], values: &mut Values) -> Result<Conversion> {
        let mut number = |rest: &mut &[u8]| -> Result<i32> {
            let most = MAX_BYTES as i32;
            if let Some(after) = rest.strip_prefix(b"*") {
                *rest = after;
                return Ok((self.next_value(values, 4)? as i32).clamp(-most, most));
            }
            let digits = take(rest, b"0123456789").iter();
            Ok(digits.fold(0, |sum, digit| (sum * 10 + i32::from(digit - b'0')).min(most)))
        };
        let flags = String::from_utf8_lossy(take(rest, b"-+ #0")).into_owned();
        let width = number(rest)?;
        let precision = if take(rest, b".").is_empty() { -1 } else { number(rest)? };
        let size = match take(rest, b"hlzjt") {
            b"hh" => 1,
            b"h" => 2,
            b"" => 4,
            _ => 8,
        };
        let letter = rest.split_off_first().copied().unwrap_or(0);
        Ok(Conversion { flags, width, precision, size, letter })
    }

    /// Reads the argument of a conversion. Returns `None` if the conversion takes no argument.
    fn datum(&mut self, conversion: &Conversion, values: &mut Values) -> Result<Option<Datum>> {
        let passed = conversion.size.max(4);
        let unused = 64 - 8 * conversion.size;
        Ok(Some(match conversion.letter {
            b'd' | b'i' => {
                Datum::Signed((self.next_value(values, passed)? << unused) as i64 >> unused)
            }
            b'u' | b'o' | b'x' | b'X' => {
                Datum::Unsigned(self.next_value(values, passed)? << unused >> unused)
            }
            letter if b"aAeEfFgG".contains(&letter) => {
                Datum::Float(f64::from_bits(self.next_value(values, 8)?))
            }
            b'c' => Datum::Text(vec![self.next_value(values, 4)? as u8]),
            b'p' => Datum::Text(format!("{:#x}", self.next_value(values, 8)?).into()),
            b's' => Datum::Text(match self.next_value(values, 8)? {
                0 => b"(null)".into(),
                bits => {
                    let most = usize::try_from(conversion.precision).unwrap_or(usize::MAX);
                    self.string(Value { bits, ..Value::default() }, most, values.lane)?
                }
            }),
            _ => return Ok(None),
        }))
    }
}

/// Takes the bytes at the start of `rest` that are among `set`.
fn take<'a>(rest: &mut &'a [u8], set: &[u8]) -> &'a [u8] {
    let (taken, after) = rest.split_at(rest.iter().take_while(|it| set.contains(it)).count());
    *rest = after;
    taken
}

impl Conversion {
    fn apply(&self, datum: Datum) -> Vec<u8> {
        let Self { flags, width, precision, letter, .. } = self;
        // The longest `double` has 309 digits before its point.
        let mut output =
            vec![0u8; width.unsigned_abs() as usize + *precision.max(&0) as usize + 400];
        let to = output.as_mut_ptr().cast();
        let len = output.len();
        let length = if matches!(datum, Datum::Float(_)) { "" } else { "ll" };
        // C leaves `#` undefined for decimal integers.
        let flags = if b"diu".contains(letter) { flags.replace('#', "") } else { flags.clone() };
        let format =
            CString::new(format!("%{flags}*.*{length}{}", *letter as char)).unwrap_or_default();
        let format = format.as_ptr();
        let written = match datum {
            // SAFETY: the format takes two `int`s and a `long long`, and `to` has `len` bytes.
            Datum::Signed(n) => unsafe {
                snprintf(to, len, format, *width, *precision, n as c_longlong)
            },
            // SAFETY: as above, for an `unsigned long long`.
            Datum::Unsigned(n) => unsafe { snprintf(to, len, format, *width, *precision, n) },
            // SAFETY: as above, for a `double`.
            Datum::Float(x) => unsafe { snprintf(to, len, format, *width, *precision, x) },
            Datum::Text(text) => {
                let padding =
                    vec![b' '; (width.unsigned_abs() as usize).saturating_sub(text.len())];
                let is_left = *width < 0 || flags.contains('-');
                return if is_left { [text, padding] } else { [padding, text] }.concat();
            }
        };
        output.truncate((written.max(0) as usize).min(len - 1));
        output
    }
}
