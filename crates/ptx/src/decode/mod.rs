//! Turns the syntax tree into code: names become indices and addresses, and opcodes become
//! closures.

mod arithmetic;
mod arrays;
mod bits;
mod body;
mod compare;
mod control;
mod convert;
mod copies;
mod flow;
mod formula;
mod globals;
mod instruction;
mod integer;
mod mbarrier;
mod memory;
mod scope;
mod special;
mod tensor;
mod uses;
mod video;

use std::collections::HashMap;
use std::ops::Range;

use globals::{Globals, Storage, Symbol};

use super::code::{Body, Function, Instruction, LocalArray, SharedVariable};
use super::refusal::{Reason, Refusal, Result, quote};
use super::regions::Regions;
use super::syntax::tree::{self, Unit};

pub(super) struct Decoded {
    /// The instructions of all functions.
    pub(super) code: Vec<Instruction>,
    pub(super) functions: Vec<Function>,
    /// Maps each kernel's name to its function index and its PTX line.
    pub(super) entries: HashMap<String, (usize, u32)>,
    /// The functions whose addresses are taken.
    pub(super) pointed_to: Vec<usize>,
    pub(super) shared: Vec<SharedVariable>,
    pub(super) local: Vec<LocalArray>,
    pub(super) variables: HashMap<String, Range<u64>>,
    pub(super) regions: Regions,
    _storage: Vec<Storage>,
}

pub(super) fn decode(unit: &Unit<'_>) -> Result<Decoded> {
    let (mut globals, definitions) = Globals::new(unit)?;
    let mut code = Vec::new();
    let mut functions = Vec::new();
    let mut entries = HashMap::new();
    for (index, function) in definitions.into_iter().enumerate() {
        let body = match &function.body {
            None => external(function),
            Some(statements) => {
                match body::decode((index, function), statements, &mut globals, &mut code) {
                    Ok(routine) => Body::Code(routine),
                    Err(refusal) if refusal.reason == Reason::Unsupported => Body::Refused(refusal),
                    Err(refusal) => return Err(refusal),
                }
            }
        };
        if function.is_entry {
            entries.insert(function.name.to_owned(), (index, function.line));
        }
        functions.push(Function { name: function.name.to_owned(), body });
    }
    let Globals { symbols, regions, storage, shared, local, pointed_to, .. } = globals;
    let variables = symbols.into_iter().filter_map(|(name, symbol)| match symbol {
        Symbol::Global(index) => {
            Some((name.to_owned(), regions[index].start..regions[index].end()))
        }
        _ => None,
    });
    Ok(Decoded {
        code,
        functions,
        entries,
        pointed_to: pointed_to.into_iter().collect(),
        shared,
        local,
        variables: variables.collect(),
        regions: Regions::new(regions, 0),
        _storage: storage,
    })
}

/// Returns the body for a function that is declared but not defined, which a driver would have to
/// supply.
fn external(function: &tree::Function<'_>) -> Body {
    match function.name {
        "vprintf" if !function.is_entry => Body::Printf,
        "__assertfail" if !function.is_entry => Body::Assert,
        name => {
            let what = format!("device linking, for the external function {}", quote(name));
            Body::Refused(Refusal::unsupported(function.line, what))
        }
    }
}
