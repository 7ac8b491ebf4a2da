//! PTX's types and state spaces.

use super::float::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Register,
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
    /// The address itself determines the state space.
    Generic,
}

impl Space {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "reg" => Self::Register,
            "global" => Self::Global,
            "const" => Self::Constant,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Parameter,
            _ => return None,
        })
    }

    /// Like [`parse`](Self::parse), but a cluster's shared memory is taken to be the block's own. That is
    /// right because `mapa` is refused, so no kernel can have the address of another block's.
    pub(crate) fn parse_in_cluster(name: &str) -> Option<Self> {
        Self::parse(if name == "shared::cluster" { "shared" } else { name })
    }

    /// The generic address of this space's address 0. Global and constant memory use the host's
    /// addresses. The windows of the other spaces lie where the host has no memory.
    pub(crate) fn window(self) -> u64 {
        match self {
            Self::Shared => 0x7ff1 << 48,
            Self::Local => 0x7ff2 << 48,
            Self::Parameter => 0x7ff3 << 48,
            _ => 0,
        }
    }

    /// The space that a generic address is in. Constant memory counts as global.
    #[inline]
    pub(crate) fn of(address: u64) -> Self {
        let has = |space: &Self| space.window() >> 48 == address >> 48;
        [Self::Shared, Self::Local, Self::Parameter].into_iter().find(has).unwrap_or(Self::Global)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TypeClass {
    Bits,
    Unsigned,
    Signed,
    Float(Format),
    Predicate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub(crate) kind: TypeClass,
    /// The width of one number.
    pub(crate) bits: u32,
    /// Whether a register holds two numbers, as in `f16x2`.
    pub(crate) is_pair: bool,
}

impl Type {
    pub(crate) const PREDICATE: Self = Self::new(TypeClass::Predicate, 1);
    pub(crate) const U32: Self = Self::new(TypeClass::Unsigned, 32);
    pub(crate) const S32: Self = Self::new(TypeClass::Signed, 32);
    pub(crate) const U64: Self = Self::new(TypeClass::Unsigned, 64);

    pub(crate) const fn new(kind: TypeClass, bits: u32) -> Self {
        Self { kind, bits, is_pair: false }
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        let float = |format, bits| Self::new(TypeClass::Float(format), bits);
        let single = name.strip_suffix("x2");
        let ty = match single.unwrap_or(name) {
            "pred" => Self::PREDICATE,
            "e4m3" => float(Format::E4M3, 8),
            "e5m2" => float(Format::E5M2, 8),
            "f16" => float(Format::F16, 16),
            "bf16" => float(Format::BF16, 16),
            "tf32" => float(Format::TF32, 32),
            "f32" => float(Format::F32, 32),
            "f64" => float(Format::F64, 64),
            other => {
                let (kind, bits) = match other.split_at_checked(1)? {
                    ("b", bits) => (TypeClass::Bits, bits),
                    ("u", bits) => (TypeClass::Unsigned, bits),
                    ("s", bits) => (TypeClass::Signed, bits),
                    _ => return None,
                };
                Self::new(kind, bits.parse().ok().filter(|it| [8, 16, 32, 64, 128].contains(it))?)
            }
        };
        match single {
            Some(_) => (8..=16).contains(&ty.bits).then_some(Self { is_pair: true, ..ty }),
            None => Some(ty),
        }
    }

    pub(crate) fn bytes(self) -> usize {
        (self.bits as usize).div_ceil(8) << usize::from(self.is_pair)
    }

    pub(crate) fn format(self) -> Option<Format> {
        if let TypeClass::Float(format) = self.kind { Some(format) } else { None }
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self.kind, TypeClass::Bits | TypeClass::Unsigned | TypeClass::Signed)
    }

    pub(crate) fn is_signed(self) -> bool {
        self.kind == TypeClass::Signed
    }

    /// The bits of one number, with zeros above them.
    #[inline]
    pub(crate) fn truncate(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - self.bits))
    }

    /// The bits of one number, sign-extended if the type is signed and zero-extended otherwise.
    #[inline]
    pub(crate) fn extend(self, value: u64) -> u64 {
        let sign = u64::from(self.is_signed()) << (self.bits - 1);
        (self.truncate(value) ^ sign).wrapping_sub(sign)
    }

    /// The integer that the bits stand for.
    #[inline]
    pub(crate) fn integer(self, value: u64) -> i128 {
        let value = self.extend(value);
        if self.is_signed() { (value as i64).into() } else { value.into() }
    }

    /// Clamps `value` to this type's range, and returns its bits.
    pub(crate) fn saturate(self, value: i128) -> u64 {
        let least = if self.is_signed() { -1 << (self.bits - 1) } else { 0 };
        value.clamp(least, least + (1 << self.bits) - 1) as u64
    }

    /// Applies `f` to the number in each operand, or to each half of a pair in turn.
    #[inline]
    pub(crate) fn map<const N: usize>(self, values: [u64; N], f: impl Fn([u64; N]) -> u64) -> u64 {
        let part = |shift| self.truncate(f(values.map(|it| self.truncate(it >> shift)))) << shift;
        if self.is_pair { part(0) | part(self.bits) } else { part(0) }
    }
}
