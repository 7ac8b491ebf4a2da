//! The names within a function.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::globals::{Globals, Symbol, defined_twice};
use super::{arrays, special};
use crate::code::{
    LocalArray, MAX_LOCAL, Needs, Operand, Register, SharedVariable, Slot, function_address,
};
use crate::refusal::{Refusal, Result, quote};
use crate::regions::Origin;
use crate::syntax::tree::{self, Variable};
use crate::types::{Space, Type};

#[derive(Clone, Copy)]
pub(super) enum Binding {
    Register(Register),
    /// A vector register, whose elements are consecutive registers.
    Vector {
        first: Register,
        width: u32,
    },
    /// A local variable, or a parameter of a function or a call.
    Frame {
        offset: u64,
        bytes: u64,
        origin: Origin,
    },
    /// The offset of a kernel's parameter.
    Parameter(u64),
    Symbol(Symbol),
}

/// The declarations within one pair of braces.
#[derive(Default)]
struct Scope<'a> {
    names: HashMap<&'a str, Binding>,
    /// Maps the prefix of a declaration such as `%r<8>` to its count, and to the number of elements
    /// in each register. A register gets an index at its first use, so a large count costs nothing.
    ranges: HashMap<&'a str, (u64, u32)>,
    /// The names of the scope's predicate registers, and the prefixes of its predicate ranges.
    predicates: HashSet<&'a str>,
    labels: Labels<'a>,
    /// The end of the frame when the scope opened.
    frame_start: u64,
}

/// The labels of one scope. They are collected before the scope is decoded.
#[derive(Default)]
pub(super) struct Labels<'a> {
    /// The index of the instruction at each label.
    pub(super) single: HashMap<&'a str, usize>,
    pub(super) lists: HashMap<&'a str, &'a [&'a str]>,
}

pub(super) struct Scopes<'a, 'g, 'u> {
    globals: &'g mut Globals<'u>,
    open: Vec<Scope<'a>>,
    /// The line that errors are reported on.
    pub(super) line: u32,
    function: usize,
    pub(super) is_entry: bool,
    /// The offsets of the [`arrays`] in the function's depot, until the depot is declared.
    depot_offsets: BTreeSet<u64>,
    /// The origins of those arrays by their offsets, once the depot is declared.
    pub(super) depot: HashMap<u64, Origin>,
    pub(super) registers: Register,
    /// The register that holds the carry flag of `add.cc` and similar instructions.
    pub(super) carry: Register,
    frame_end: u64,
    pub(super) frame_bytes: u64,
    pub(super) frame_align: u64,
    pub(super) needs: Needs,
}

impl<'a, 'g, 'u> Scopes<'a, 'g, 'u> {
    pub(super) fn new(
        globals: &'g mut Globals<'u>,
        function: usize,
        is_entry: bool,
        depot_offsets: BTreeSet<u64>,
    ) -> Self {
        Self {
            globals,
            open: Vec::new(),
            line: 0,
            function,
            is_entry,
            depot_offsets,
            depot: HashMap::new(),
            registers: 1,
            carry: 0,
            frame_end: 0,
            frame_bytes: 0,
            frame_align: 16,
            needs: Needs::default(),
        }
    }

    pub(super) fn malformed(&self, message: impl Into<String>) -> Refusal {
        Refusal::malformed(self.line, message)
    }

    pub(super) fn open(&mut self, labels: Labels<'a>) {
        self.open.push(Scope { labels, frame_start: self.frame_end, ..Scope::default() });
    }

    pub(super) fn close(&mut self) {
        self.frame_end = self.open.pop().map_or(0, |scope| scope.frame_start);
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.open.last_mut().expect("a function's own scope stays open")
    }

    pub(super) fn fresh_register(&mut self) -> Register {
        self.registers += 1;
        self.registers - 1
    }

    fn fresh_binding(&mut self, width: u32) -> Binding {
        let first = self.registers;
        self.registers += width;
        if width == 1 { Binding::Register(first) } else { Binding::Vector { first, width } }
    }

    pub(super) fn bind(&mut self, name: &'a str, binding: Binding) -> Result<()> {
        match self.innermost().names.insert(name, binding) {
            Some(_) => Err(defined_twice(self.line, name)),
            None => Ok(()),
        }
    }

    pub(super) fn declare(&mut self, variable: &Variable<'a>) -> Result<()> {
        let &Variable { line, name, space, bytes, .. } = variable;
        self.line = line;
        if variable.ty == Type::PREDICATE {
            self.innermost().predicates.insert(name);
        }
        let width = bytes / variable.ty.bytes() as u64;
        let binding = match (space, variable.count) {
            (Space::Register, _) if !matches!(width, 1 | 2 | 4) => {
                return Err(Refusal::unsupported(line, "arrays of registers"));
            }
            (Space::Register, Some(count)) => {
                self.innermost().ranges.insert(name, (count, width as u32));
                return Ok(());
            }
            (_, Some(_)) => return Err(Refusal::unsupported(line, "ranges of variables")),
            (Space::Register, _) => self.fresh_binding(width as u32),
            (Space::Local | Space::Parameter, _) => {
                let offset = self.extend_frame(bytes, variable.align)?;
                let origin = match space {
                    Space::Local if name.starts_with(arrays::DEPOT) => {
                        self.divide_depot(offset..offset + bytes);
                        Origin::NONE
                    }
                    Space::Local => self.add_array(offset..offset + bytes),
                    _ => Origin::NONE,
                };
                Binding::Frame { offset, bytes, origin }
            }
            _ => {
                let symbol = self.globals.allocate(variable)?;
                self.globals.initialize(variable, symbol)?;
                Binding::Symbol(symbol)
            }
        };
        self.bind(name, binding)
    }

    /// Returns the offset of the new bytes.
    fn extend_frame(&mut self, bytes: u64, align: u64) -> Result<u64> {
        let offset = self.frame_end.next_multiple_of(align.max(8));
        self.frame_end = offset + bytes;
        self.frame_bytes = self.frame_bytes.max(self.frame_end);
        self.frame_align = self.frame_align.max(align);
        if self.frame_end > MAX_LOCAL {
            return Err(self.malformed(format!("over {MAX_LOCAL} bytes of local memory")));
        }
        Ok(offset)
    }

    fn add_array(&mut self, offsets: Range<u64>) -> Origin {
        self.globals.local.push(LocalArray { function: self.function, offsets });
        Origin::of_local_array(self.globals.local.len() - 1)
    }

    /// Adds the arrays of the depot. Each reaches up to the next.
    fn divide_depot(&mut self, Range { start, mut end }: Range<u64>) {
        for &offset in std::mem::take(&mut self.depot_offsets).range(..end - start).rev() {
            let origin = self.add_array(start + offset..end);
            self.depot.insert(offset, origin);
            end = start + offset;
        }
    }

    pub(super) fn find(&mut self, name: &'a str) -> Option<Binding> {
        for depth in (0..self.open.len()).rev() {
            let scope = &self.open[depth];
            if let Some(&binding) = scope.names.get(name) {
                return Some(binding);
            }
            if let Some(width) = scope.width_in_range(name) {
                let binding = self.fresh_binding(width);
                self.open[depth].names.insert(name, binding);
                return Some(binding);
            }
        }
        self.globals.symbols.get(name).copied().map(Binding::Symbol)
    }

    pub(super) fn is_predicate(&self, name: &str) -> bool {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        self.open.iter().any(|it| it.predicates.contains(name) || it.predicates.contains(prefix))
    }

    fn undeclared(&self, name: &str) -> Refusal {
        self.malformed(format!("{} is not declared", quote(name)))
    }

    pub(super) fn label(&self, name: &str) -> Result<usize> {
        let found = self.open.iter().rev().find_map(|scope| scope.labels.single.get(name));
        found.copied().ok_or_else(|| self.undeclared(name))
    }

    /// Removes a list of branch targets, and resolves its labels. Only one instruction may use each
    /// list, so that the decoded code is no larger than the PTX text.
    pub(super) fn take_targets(&mut self, name: &str) -> Result<Box<[usize]>> {
        let found = self.open.iter_mut().rev().find_map(|scope| scope.labels.lists.remove(name));
        let missing =
            || Refusal::unsupported(self.line, "a list of targets that is missing or shared");
        found.ok_or_else(missing)?.iter().map(|label| self.label(label)).collect()
    }

    /// Resolves a register's name. `_` gives a fresh register that nothing reads.
    pub(super) fn register(&mut self, name: &'a str) -> Result<Register> {
        match self.find(name) {
            _ if name == "_" => Ok(self.fresh_register()),
            Some(Binding::Register(register)) => Ok(register),
            Some(_) => Err(self.malformed(format!("{} is not a register", quote(name)))),
            None => Err(self.undeclared(name)),
        }
    }

    /// Returns the elements of an operand that names a vector register.
    fn vector(&mut self, operand: &tree::Operand<'a>) -> Option<Range<Register>> {
        let tree::Operand::Name(name, 0) = *operand else { return None };
        let Binding::Vector { first, width } = self.find(name)? else { return None };
        Some(first..first + width)
    }

    /// Returns the number of elements in `{a, b}` or in a vector register, and `None` for a scalar.
    pub(super) fn width(&mut self, operand: &tree::Operand<'a>) -> Option<usize> {
        match operand {
            tree::Operand::Vector(elements) => Some(elements.len()),
            other => self.vector(other).map(|elements| elements.len()),
        }
    }

    /// Resolves an element of a vector register, such as `v.x`.
    fn element(&mut self, name: &'a str, component: &str) -> Option<Register> {
        const NAMES: [&str; 8] = ["x", "y", "z", "w", "r", "g", "b", "a"];
        let index = NAMES.iter().position(|it| *it == component)? % 4;
        self.vector(&tree::Operand::Name(name, 0))?.nth(index)
    }

    /// The registers of `a`, `a|b`, `{a, b}` or a vector register.
    pub(super) fn outputs(&mut self, operand: &tree::Operand<'a>) -> Result<Vec<Register>> {
        if let Some(elements) = self.vector(operand) {
            return Ok(elements.collect());
        }
        let mut one = |operand: &tree::Operand<'a>| match *operand {
            tree::Operand::Name(name, 0) => self.register(name),
            tree::Operand::Component(name, component) => self
                .element(name, component)
                .ok_or_else(|| self.undeclared(&format!("{name}.{component}"))),
            _ => Err(self.malformed("a result must go to a register")),
        };
        match operand {
            tree::Operand::Vector(elements) => elements.iter().map(one).collect(),
            tree::Operand::Both(a, b) => Ok(vec![self.register(a)?, self.register(b)?]),
            single => Ok(vec![one(single)?]),
        }
    }

    /// The values of `a`, `{a, b}` or a vector register.
    pub(super) fn inputs(&mut self, operand: &tree::Operand<'a>, ty: Type) -> Result<Vec<Operand>> {
        match (operand, self.vector(operand)) {
            (_, Some(elements)) => Ok(elements.map(Operand::Register).collect()),
            (tree::Operand::Vector(elements), _) => {
                elements.iter().map(|it| self.input(it, ty)).collect()
            }
            (single, None) => Ok(vec![self.input(single, ty)?]),
        }
    }

    pub(super) fn input(&mut self, operand: &tree::Operand<'a>, ty: Type) -> Result<Operand> {
        match *operand {
            tree::Operand::Number(number) => Ok(Operand::number(number.bits(ty))),
            tree::Operand::Name(name, offset) => self.value(name, offset),
            tree::Operand::Not(name) => self.register(name).map(Operand::Not),
            tree::Operand::Component(name, component) => {
                let element = self.element(name, component).map(Operand::Register);
                element.or_else(|| special::along(name, component)).ok_or_else(|| {
                    let what = format!("the operand {}", quote(&format!("{name}.{component}")));
                    Refusal::unsupported(self.line, what)
                })
            }
            _ => Err(self.malformed("an operand must be a register, a number or a name")),
        }
    }

    /// Resolves a name to an operand: the value of a register, or the address of a variable or a
    /// function.
    pub(super) fn value(&mut self, name: &'a str, offset: u64) -> Result<Operand> {
        let address = |start: u64| Operand::number(start.wrapping_add(offset));
        Ok(match self.find(name) {
            Some(Binding::Register(register)) if offset == 0 => Operand::Register(register),
            Some(Binding::Register(register)) => Operand::Offset(register, offset),
            Some(Binding::Vector { .. }) => {
                return Err(self.malformed(format!("{} is a vector, not a scalar", quote(name))));
            }
            Some(Binding::Frame { offset: start, origin, .. }) => {
                Operand::Frame(start.wrapping_add(offset), origin)
            }
            Some(Binding::Parameter(start)) => address(start),
            Some(Binding::Symbol(Symbol::Global(index))) => {
                let start = self.globals.regions[index].start;
                Operand::Constant(start.wrapping_add(offset), Origin::new(index))
            }
            Some(Binding::Symbol(Symbol::Shared(index))) => {
                self.needs.shared.push(index);
                address(SharedVariable::address(index))
            }
            Some(Binding::Symbol(Symbol::Function(index))) => {
                self.globals.pointed_to.insert(index);
                address(function_address(index))
            }
            Some(Binding::Symbol(Symbol::External)) => {
                let what = format!("the external variable {}", quote(name));
                return Err(Refusal::unsupported(self.line, what));
            }
            None => self.special(name)?,
        })
    }

    fn special(&mut self, name: &str) -> Result<Operand> {
        const LACKING: [&str; 6] =
            ["%pm", "%envreg", "%gridid", "%reserved_", "%aggr_", "%current_"];
        if name.starts_with("%reserved_smem") {
            self.needs.shared.push(SharedVariable::RESERVED);
        }
        special::named(name).ok_or_else(|| {
            if LACKING.iter().any(|it| name.starts_with(it)) {
                Refusal::unsupported(self.line, format!("the register {}", quote(name)))
            } else {
                self.undeclared(name)
            }
        })
    }

    /// Returns the state space of a variable. Returns `None` for a register, which may point into
    /// any space.
    pub(super) fn space_of(&mut self, name: &'a str) -> Option<Space> {
        match self.find(name)? {
            Binding::Frame { .. } => Some(Space::Local),
            Binding::Parameter(_) => Some(Space::Parameter),
            Binding::Symbol(Symbol::Shared(_)) => Some(Space::Shared),
            Binding::Symbol(Symbol::Global(_)) => Some(Space::Global),
            _ => None,
        }
    }

    /// Resolves the name of a parameter or a result, in a function's signature or in a call.
    pub(super) fn slot(&mut self, name: &'a str) -> Result<Slot> {
        match self.find(name) {
            Some(Binding::Frame { offset, bytes, .. }) => {
                Ok(Slot::Frame { first: offset as usize / 8, words: bytes.div_ceil(8) as usize })
            }
            _ => self.register(name).map(Slot::Register),
        }
    }
}

impl Scope<'_> {
    /// If a range declares `name`, returns the number of elements in that register.
    fn width_in_range(&self, name: &str) -> Option<u32> {
        // The prefix may end in digits too.
        let digits = name.bytes().rev().take(20).take_while(u8::is_ascii_digit).count();
        (1..=digits).map(|digits| name.split_at(name.len() - digits)).find_map(
            |(prefix, number)| {
                let &(count, width) = self
                    .ranges
                    .get(prefix)
                    .filter(|_| number == "0" || !number.starts_with('0'))?;
                number.parse().is_ok_and(|number: u64| number < count).then_some(width)
            },
        )
    }
}
