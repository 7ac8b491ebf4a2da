//! Decoding one function.

use std::collections::HashMap;

use super::globals::{Globals, defined_twice};
use super::scope::{Binding, Labels, Scopes};
use super::{arrays, flow, instruction, uses};
use crate::code::{Control, Entry, Instruction, Location, MAX_REGISTERS, Op, Parts, Routine, Slot};
use crate::refusal::{Refusal, Result};
use crate::syntax::tree::{Function, Position, Statement, Variable};

/// The limit on a kernel's parameters, as on a GPU of compute capability 7.0 or later.
const MAX_PARAMETER_BYTES: u64 = 32_764;

/// Appends the instructions of the function with this index to `code`.
pub(super) fn decode<'a>(
    (index, function): (usize, &Function<'a>),
    statements: &'a [Statement<'a>],
    globals: &mut Globals<'_>,
    code: &mut Vec<Instruction>,
) -> Result<Routine> {
    let mut labels = labels(statements, code.len())?.into_iter();
    let mut scopes = Scopes::new(globals, index, function.is_entry, arrays::offsets(statements));
    let mut routine = Routine { start: code.len(), ..Routine::default() };
    scopes.open(labels.next().unwrap_or_default());
    if function.is_entry {
        routine.entry = Some(entry(function, &mut scopes)?);
    } else {
        routine.parameters = slots(&function.parameters, &mut scopes)?;
        routine.results = slots(&function.results, &mut scopes)?;
    }

    let mut own = Vec::new();
    let mut lines = Lines::default();
    for statement in statements {
        match statement {
            Statement::Open => scopes.open(labels.next().unwrap_or_default()),
            Statement::Close => scopes.close(),
            Statement::Variable(variable) => scopes.declare(variable)?,
            Statement::Label { .. } | Statement::Targets { .. } => {}
            Statement::Location { at, inlined_at } => lines.move_to(*at, *inlined_at),
            Statement::Instruction(text) => {
                let location = Location { ptx_line: text.line, ..lines.current };
                own.push(Instruction { location, ..instruction::decode(text, &mut scopes)? });
            }
        }
    }
    let location = Location { ptx_line: scopes.line.max(function.line), ..lines.current };
    let last = Parts::bare(Op::Control(Control::Return)).into();
    own.push(Instruction { location, ..last });

    flow::order(&mut own, routine.start);
    uses::mark(&mut own, scopes.registers, &routine);
    routine.registers = flow::share_registers(&mut own, scopes.registers, &mut routine);
    if routine.registers > MAX_REGISTERS {
        let message = format!("the function needs over {MAX_REGISTERS} registers");
        return Err(Refusal::malformed(function.line, message));
    }
    code.append(&mut own);
    let Scopes { frame_bytes, frame_align, needs, .. } = scopes;
    Ok(Routine { frame_bytes, frame_align, needs, ..routine })
}

/// Collects the labels of each scope, in the order in which the scopes open. This is done before
/// decoding, because a branch may come before its label.
fn labels<'a>(statements: &'a [Statement<'a>], mut next: usize) -> Result<Vec<Labels<'a>>> {
    let mut all = vec![Labels::default()];
    let mut outer = Vec::new();
    let mut current = 0;
    for statement in statements {
        match statement {
            Statement::Open => {
                outer.push(std::mem::replace(&mut current, all.len()));
                all.push(Labels::default());
            }
            Statement::Close => current = outer.pop().unwrap_or(0),
            Statement::Label { line, name } => {
                if all[current].single.insert(name, next).is_some() {
                    return Err(defined_twice(*line, name));
                }
            }
            Statement::Targets { name, labels } => _ = all[current].lists.insert(name, labels),
            Statement::Instruction(_) => next += 1,
            Statement::Variable(_) | Statement::Location { .. } => {}
        }
    }
    Ok(all)
}

fn slots<'a>(variables: &[Variable<'a>], scopes: &mut Scopes<'a, '_, '_>) -> Result<Vec<Slot>> {
    variables.iter().map(|it| scopes.declare(it).and_then(|()| scopes.slot(it.name))).collect()
}

fn entry<'a>(function: &Function<'a>, scopes: &mut Scopes<'a, '_, '_>) -> Result<Entry> {
    let mut entry = Entry::default();
    let mut end = 0u64;
    for parameter in &function.parameters {
        scopes.line = parameter.line;
        let start = end.next_multiple_of(parameter.align);
        end = start + parameter.bytes;
        if end > MAX_PARAMETER_BYTES {
            return Err(scopes.malformed(format!("over {MAX_PARAMETER_BYTES} bytes of parameters")));
        }
        scopes.bind(parameter.name, Binding::Parameter(start))?;
        entry.parameters.push(start as usize..end as usize);
    }
    for (directive, numbers) in &function.directives {
        let sizes = std::array::from_fn(|axis| numbers.get(axis).copied().unwrap_or(1));
        if sizes.contains(&0) && matches!(*directive, "maxntid" | "reqntid" | "reqnctapercluster") {
            return Err(Refusal::malformed(
                function.line,
                format!("`.{directive}` has a size of 0"),
            ));
        }
        let threads = Some(sizes.into_iter().fold(1, u32::saturating_mul));
        match *directive {
            "maxntid" => entry.most_threads = threads,
            "reqntid" => (entry.most_threads, entry.required_block) = (threads, Some(sizes)),
            "maxnreg" => entry.most_registers = Some(sizes[0]),
            "reqnctapercluster" => {
                (entry.needs_cluster, entry.required_cluster) = (true, Some(sizes))
            }
            "explicitcluster" => entry.needs_cluster = true,
            "minnctapersm" | "maxnctapersm" | "maxclusterrank" | "noreturn" => {}
            _ => {
                let what = format!("the directive `.{directive}`");
                return Err(Refusal::unsupported(function.line, what));
            }
        }
    }
    Ok(entry)
}

/// Tracks the current source location through `.loc` directives.
#[derive(Default)]
struct Lines {
    current: Location,
    /// Maps each position in inlined code to the outermost call that it was last inlined into.
    outermost: HashMap<Position, Position>,
}

impl Lines {
    fn move_to(&mut self, at: Position, inlined_at: Option<Position>) {
        let call = inlined_at.map(|call| self.outermost.get(&call).copied().unwrap_or(call));
        self.outermost.extend(call.map(|call| (at, call)));
        // Line 0 marks code that the compiler has moved or merged. The previous line is kept as the
        // best guess.
        if at[1] != 0 {
            let line = |[file, line, _column]: Position| [file, line];
            self.current.source = Some(line(at));
            self.current.inlined_at = call.map(line).filter(|call| call[1] != 0);
        }
    }
}
