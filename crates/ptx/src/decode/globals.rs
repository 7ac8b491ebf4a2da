//! The names that all functions share, and the memory of a module's variables.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use crate::code::{LocalArray, SharedVariable, function_address};
use crate::refusal::{Refusal, Result, quote};
use crate::regions::{Name, Region};
use crate::syntax::tree::{Function, Unit, Variable};
use crate::types::Space;

/// The most memory that a module's variables may take together.
const MAX_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub(super) enum Symbol {
    Function(usize),
    /// An index into the regions.
    Global(usize),
    Shared(usize),
    /// A variable that another module would have to define.
    External,
}

/// Owns a variable's bytes, which are reached only through their addresses.
pub(super) struct Storage {
    _bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Globals<'a> {
    pub(super) symbols: HashMap<&'a str, Symbol>,
    pub(super) regions: Vec<Region>,
    pub(super) storage: Vec<Storage>,
    pub(super) shared: Vec<SharedVariable>,
    pub(super) local: Vec<LocalArray>,
    pub(super) pointed_to: BTreeSet<usize>,
    bytes: u64,
}

pub(super) fn defined_twice(line: u32, name: &str) -> Refusal {
    Refusal::malformed(line, format!("{} is defined twice", quote(name)))
}

/// The last name in a C++ symbol, such as the `tile` of `_ZZ7productPfE4tile`, for reports.
fn source_name(symbol: &str) -> &str {
    // The symbol of a variable in a function or a namespace may end with a number or an `E`.
    let numbered = symbol.rsplit_once('_').filter(|(_, it)| it.parse::<u8>().is_ok());
    let stems = [Some(symbol), symbol.strip_suffix('E'), numbered.map(|(stem, _)| stem)];
    let mut stems = stems.into_iter().flatten().filter(|_| symbol.starts_with("_Z"));
    let last = stems.find_map(|stem| {
        let mut splits = (1..stem.len().min(100)).map(|len| stem.split_at(stem.len() - len));
        splits.find(|(before, name)| {
            before.ends_with(&name.len().to_string())
                && !name.starts_with(|c: char| c.is_ascii_digit())
        })
    });
    last.map_or(symbol, |(_, name)| name)
}

impl<'a> Globals<'a> {
    /// Allocates and initializes the module's variables. Also returns one entry for each function:
    /// its definition if there is one, and otherwise its declaration.
    pub(super) fn new<'u>(unit: &'u Unit<'a>) -> Result<(Self, Vec<&'u Function<'a>>)> {
        let mut this = Self::default();
        let mut functions = Vec::<&Function<'_>>::new();
        for (name, bytes) in [("reserved", SharedVariable::RESERVED_BYTES), ("dynamic", 0)] {
            this.shared.push(SharedVariable { name: name.to_owned(), bytes, align: 1 });
        }
        for function in &unit.functions {
            match this.symbols.get(function.name) {
                Some(_) if function.body.is_none() => {}
                Some(&Symbol::Function(index)) if functions[index].body.is_none() => {
                    functions[index] = function;
                }
                Some(_) => return Err(defined_twice(function.line, function.name)),
                None => {
                    this.symbols.insert(function.name, Symbol::Function(functions.len()));
                    functions.push(function);
                }
            }
        }
        let (external, own) = unit.variables.iter().partition::<Vec<_>, _>(|it| it.is_extern);
        for variable in &own {
            let symbol = this.allocate(variable)?;
            if this.symbols.insert(variable.name, symbol).is_some() {
                return Err(defined_twice(variable.line, variable.name));
            }
        }
        for variable in external {
            if let Entry::Vacant(entry) = this.symbols.entry(variable.name) {
                entry.insert(match variable.space {
                    Space::Shared => Symbol::Shared(SharedVariable::DYNAMIC),
                    _ => Symbol::External,
                });
            }
        }
        // Initialization comes after all allocation, because an initial value may be the address of
        // a later variable.
        for variable in own {
            this.initialize(variable, this.symbols[variable.name])?;
        }
        Ok((this, functions))
    }

    /// Makes room for a global, constant or shared variable.
    pub(super) fn allocate(&mut self, variable: &Variable<'_>) -> Result<Symbol> {
        let &Variable { line, name, bytes, align, space, .. } = variable;
        if space == Space::Shared {
            if self.shared.len() == SharedVariable::MOST {
                // The entries for reserved and dynamic shared memory are not the module's
                // variables.
                let most = SharedVariable::MOST - 2;
                return Err(Refusal::malformed(line, format!("over {most} shared variables")));
            }
            self.shared.push(SharedVariable { name: source_name(name).to_owned(), bytes, align });
            return Ok(Symbol::Shared(self.shared.len() - 1));
        }
        // The padding allows for alignment. It also keeps the end address of one variable from
        // being the start address of another.
        let padded = bytes + align;
        self.bytes += padded;
        if self.bytes > MAX_BYTES {
            let message = format!("the variables exceed the limit of {} GiB", MAX_BYTES >> 30);
            return Err(Refusal::malformed(line, message));
        }
        let mut memory = vec![0u8; padded as usize];
        let start = (memory.as_mut_ptr().expose_provenance() as u64).next_multiple_of(align);
        let name = Name::Variable(source_name(name).into());
        let is_writable = space == Space::Global;
        self.regions.push(Region {
            name,
            start,
            len: bytes,
            is_writable,
            is_part: false,
            written: None,
        });
        self.storage.push(Storage { _bytes: memory });
        Ok(Symbol::Global(self.regions.len() - 1))
    }

    pub(super) fn initialize(&mut self, variable: &Variable<'_>, symbol: Symbol) -> Result<()> {
        let refuse = |why: &str| {
            Refusal::malformed(variable.line, format!("{} {why}", quote(variable.name)))
        };
        let mut addresses = Vec::new();
        for pointer in &variable.pointers {
            let address = match self.symbols.get(pointer.symbol) {
                Some(&Symbol::Global(index)) => self.regions[index].start,
                Some(&Symbol::Function(index)) => {
                    self.pointed_to.insert(index);
                    function_address(index)
                }
                _ => return Err(refuse("must point to a global variable or a function")),
            };
            let masked = address.wrapping_add(pointer.offset) & pointer.mask;
            addresses.push((pointer.index, masked >> pointer.mask.trailing_zeros()));
        }
        for &(index, bits) in variable.numbers.iter().chain(&addresses) {
            let Symbol::Global(region) = symbol else { return Err(refuse("cannot have a value")) };
            let region = &self.regions[region];
            let size = variable.ty.bytes();
            let address = region.start + index * size as u64;
            if !region.holds(address, size as u64) {
                return Err(refuse("has more values than elements"));
            }
            let to = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
            // SAFETY: the bytes are within the variable's storage, and no kernel runs yet.
            unsafe { to.copy_from(u128::from(bits).to_le_bytes().as_ptr(), size) };
        }
        Ok(())
    }
}
