//! Calls and returns.

use std::rc::Rc;

use super::fault::{Cause, Result};
use super::paths::{Frame, Path};
use super::registers::Value;
use super::turn::Turn;
use crate::code::{
    Body, Control, Function, MAX_LOCAL, MAX_REGISTERS, Op, Routine, Slot, function_at,
};
use crate::lanes::{Mask, first, lanes};

const MAX_DEPTH: usize = 1024;

impl Turn<'_> {
    pub(super) fn call(
        &mut self,
        address: u64,
        arguments: &[Slot],
        results: &[Slot],
        path: Path,
    ) -> Result<()> {
        let functions = &self.launch.kernel.module.decoded.functions;
        let lane = first(path.lanes);
        let found = function_at(address).and_then(|index| Some((index, functions.get(index)?)));
        let Some((index, Function { name, body })) = found else {
            return Err(self.fault(lane, format!("call of {address:#x}, which is not a function")));
        };
        let fits =
            |ours: &[Slot], theirs: &[Slot]| ours.iter().map(words).eq(theirs.iter().map(words));
        match body {
            Body::Code(routine @ Routine { entry: None, .. })
                if fits(arguments, &routine.parameters)
                    && (results.is_empty() || fits(results, &routine.results)) =>
            {
                self.enter_routine(index, routine, arguments, path)
            }
            Body::Printf
                if arguments.len() == 2 && arguments.iter().chain(results).all(is_word) =>
            {
                for lane in lanes(path.lanes) {
                    let [format, values] =
                        [0, 1].map(|it| self.word(&path.frame, arguments[it], 0, lane));
                    let count =
                        Value { bits: self.printf(format, values, lane)?, ..Value::default() };
                    results
                        .iter()
                        .for_each(|&slot| self.set_word(&path.frame, slot, 0, lane, count));
                }
                self.warp.paths.push(Path { at: path.at + 1, ..path });
                Ok(())
            }
            Body::Assert if arguments.len() == 5 && arguments.iter().all(is_word) => {
                let condition =
                    self.string(self.word(&path.frame, arguments[0], 0, lane), usize::MAX, lane)?;
                let condition = String::from_utf8_lossy(&condition);
                Err(self.fault_of(
                    Cause::Assertion,
                    lane,
                    format!("assertion `{condition}` failed"),
                ))
            }
            _ => Err(self.fault(lane, format!("call of `{name}`, which takes other arguments"))),
        }
    }

    fn enter_routine(
        &mut self,
        function: usize,
        routine: &Routine,
        arguments: &[Slot],
        path: Path,
    ) -> Result<()> {
        let frame = Frame::new(function, routine, Some((Rc::clone(&path.frame), path.at)));
        let excess = match frame {
            Frame { depth, .. } if depth > MAX_DEPTH => Some((MAX_DEPTH, "nested calls")),
            Frame { registers_end, .. } if registers_end > MAX_REGISTERS => {
                Some((MAX_REGISTERS, "registers"))
            }
            Frame { local_end, .. } if local_end > MAX_LOCAL => {
                Some((MAX_LOCAL as usize, "bytes of local memory"))
            }
            _ => None,
        };
        if let Some((most, what)) = excess {
            return Err(
                self.fault(first(path.lanes), format!("stack overflow: over {most} {what}"))
            );
        }
        self.warp.registers.reserve(frame.registers_end);
        self.warp.local.open_frame(frame.local..frame.local_end, path.lanes);
        self.pass((&path.frame, arguments), (&frame, &routine.parameters), path.lanes);
        self.warp.paths.push(Path { at: routine.start, frame: Rc::new(frame), ..path });
        Ok(())
    }

    /// Passes a function's results to its caller, and resumes the lanes of `path` there. The path
    /// must be inside a call.
    pub(super) fn return_from(&mut self, path: &Path) {
        let (caller, at) = path.frame.caller.clone().expect("the path is in a call");
        let body = &self.launch.kernel.module.decoded.functions[path.frame.function].body;
        if let (Body::Code(routine), Op::Control(Control::Call { results, .. })) =
            (body, &self.launch.code()[at].op)
        {
            self.pass((&path.frame, &routine.results), (&caller, results), path.lanes);
        }
        self.warp.paths.push(Path { frame: caller, ..path.part(path.lanes, at + 1) });
    }

    fn pass(&mut self, from: (&Frame, &[Slot]), to: (&Frame, &[Slot]), mask: Mask) {
        for (source, &target) in from.1.iter().zip(to.1) {
            for word in 0..words(source) {
                for lane in lanes(mask) {
                    self.set_word(to.0, target, word, lane, self.word(from.0, *source, word, lane));
                }
            }
        }
    }

    fn word(&self, frame: &Frame, slot: Slot, word: usize, lane: usize) -> Value {
        match slot {
            Slot::Register(it) => self.warp.registers.get(frame.registers + it as usize, lane),
            Slot::Constant(bits) => Value { bits, ..Value::default() },
            Slot::Frame { first, .. } => {
                self.warp.local.load(lane, frame.local + 8 * (first + word) as u64, 8)
            }
        }
    }

    fn set_word(&mut self, frame: &Frame, slot: Slot, word: usize, lane: usize, value: Value) {
        match slot {
            Slot::Register(it) => {
                self.warp.registers.set(frame.registers + it as usize, lane, value)
            }
            Slot::Constant(_) => {}
            Slot::Frame { first, .. } => {
                self.warp.local.store(lane, frame.local + 8 * (first + word) as u64, 8, value);
            }
        }
    }
}

fn words(slot: &Slot) -> usize {
    if let Slot::Frame { words, .. } = *slot { words } else { 1 }
}

fn is_word(slot: &Slot) -> bool {
    words(slot) == 1
}
