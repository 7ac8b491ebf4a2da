//! Running a kernel on the interpreter, and reporting its mistakes.

use std::env;
use std::num::NonZero;
use std::sync::LazyLock;

use gpu_futures_ptx::{self as ptx, Argument, Cause, CheckLevel, Checks, Name, Region, Settings};

use super::image::{Body, Kernel};
use super::launch::Shape;
use super::printf;
use crate::code::*;
use crate::report::{report, warn};
use crate::world::{Handle, Locked};

/// A test's kernel finds its launch's attributes in the variable of this name, as two digits:
/// cooperative, and programmatic.
const ATTRIBUTES: &str = "stand_in_attributes";

static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// A check that the options name more than once gets the strictest of those levels.
static CHECKS: LazyLock<Checks> = LazyLock::new(|| {
    let mut checks = Checks::default();
    for (variable, level) in [
        ("GPU_EMULATE_ALLOW", CheckLevel::Allow),
        ("GPU_EMULATE_WARN", CheckLevel::Warn),
        ("GPU_EMULATE_DENY", CheckLevel::Deny),
    ] {
        for name in env::var(variable).unwrap_or_default().split_terminator(',') {
            checks.set(name.parse().expect("the command has parsed the name"), level);
        }
    }
    checks
});

/// The kernel may touch all allocated memory, but each pointer only its own allocation.
pub fn run(
    world: &mut Locked,
    stream: Handle,
    kernel: &Kernel,
    shape: Shape,
    values: &[Vec<u8>],
) -> Result {
    let Body::Ptx(code, module) = &kernel.body else { return Ok(()) };
    let Shape { grid, block, shared, cluster, is_cooperative, is_programmatic } = shape;
    if let Some(variable) = module.variable(ATTRIBUTES).filter(|it| it.end - it.start == 4) {
        let digits = 10 * i32::from(is_cooperative) + i32::from(is_programmatic);
        unsafe { *(variable.start as *mut i32) = digits };
    }
    // PTX does not say which parameters are pointers, so every parameter of that size may be one.
    let as_pointer = |value: &Vec<u8>| Some(usize::from_le_bytes(value[..].try_into().ok()?));
    let pointers = Vec::from_iter(values.iter().map(as_pointer));
    let blocks = world.heap.usable();
    let regions = blocks.iter().map(|block| {
        let argument = pointers.iter().position(|&pointer| pointer == Some(block.start));
        let name = argument.map_or(Name::Other("an allocation"), |index| Name::Argument(index + 1));
        let (start, len) = (block.start as u64, block.size as u64);
        let written = block.written.clone();
        Argument::Declared(Region { name, start, len, is_writable: true, is_part: false, written })
    });
    let stale = (1..).zip(&pointers).find_map(|(number, &pointer)| {
        let why = world.heap.find(pointer?)?.why_unusable()?;
        Some(format!("\n  argument {number} points to {why}"))
    });
    let arguments = values.iter().map(|bytes| Argument::Value(bytes)).chain(regions);
    let shape =
        ptx::Shape { grid, block, shared_bytes: shared, cluster, cooperative: is_cooperative };
    let name = format!("kernel `{}`", kernel.name());
    let warn = &|warning| warn(format!("{name}: {warning}"));
    let settings = Settings { budget: u64::MAX, checks: *CHECKS, print: &printf::keep, warn };
    let ended = world.unlocked(|| {
        let launch = ptx::Launch::new(code, shape, arguments, settings);
        unsafe { launch.run_recorded(*THREADS) }
    });
    let footprint = ended.map_err(|mistake| {
        report(format!("{name}: {mistake}{}", stale.unwrap_or_default()));
        code_of(mistake.cause)
    })?;
    world.note_access(stream, &name, footprint);
    Ok(())
}

/// A mistake for which CUDA has no code of its own, such as a race, gets the code of a trap.
fn code_of(cause: Cause) -> Code {
    match cause {
        Cause::IllegalAddress => ILLEGAL_ADDRESS,
        Cause::Misaligned => MISALIGNED_ADDRESS,
        Cause::Assertion => ASSERT,
        Cause::Unwritten | Cause::Race | Cause::Budget | Cause::Other => LAUNCH_FAILED,
    }
}
