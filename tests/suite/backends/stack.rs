//! A toy device with a kernel language of its own, written against public items only.
//!
//! The language has one kernel on each line, `name: words`. The words work on a stack of numbers,
//! once for each index below the last argument:
//!
//! | Word | Effect |
//! |---|---|
//! | `@n`, `^n`, `$n` | Pushes argument `n`: its element at the index, its first element, its value |
//! | `!n`, `+!n` | Stores the top at the index of argument `n`, or adds it to the block's element |
//! | `#n` | Pushes a copy of the stack's entry `n` |
//! | a number, `+`, `*`, `max` | The usual |

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gpu_futures::backend::fused::{Binary, FusedLoop, Operation, Origin};
use gpu_futures::backend::{
    Arg, Backend, Function, ImageLoader, LaunchLimits, LoadedModule, Loader, LoopGenerator,
    Progress, Queue, QueueOptions, Source, Toolchain,
};
use gpu_futures::{ElementType, Error, LaunchConfig, Result, Target};

use super::calling::{self, Calling};

#[derive(Clone, Default)]
pub struct Stack {
    pub compiles: Arc<AtomicUsize>,
    pub loads: Arc<AtomicUsize>,
}

/// The handle of a function.
pub struct Words(String);

impl Toolchain for Stack {
    fn language(&self) -> &str {
        "stack"
    }

    fn target(&self) -> String {
        "toy".to_owned()
    }

    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>> {
        self.compiles.fetch_add(1, Relaxed);
        match source.text.lines().find(|line| !line.contains(':')) {
            Some(line) => {
                Err(Error::Compile { kernel: kernel.into(), log: format!("no name: {line}") })
            }
            None => Ok(source.text.clone().into_bytes()),
        }
    }

    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>> {
        Ok(Some(source.text.clone().into_bytes()))
    }

    fn needs(&self) -> &'static str {
        "`source` in the stack language"
    }

    fn loop_generator(&self) -> Option<&dyn LoopGenerator> {
        Some(self)
    }
}

impl LoopGenerator for Stack {
    /// Step `n` ends up as the stack's entry `n`.
    fn generate(&self, fused: &FusedLoop) -> Result<Source> {
        let mut source = Source::default();
        source.text = format!("{}:", FusedLoop::NAME);
        for step in &fused.steps {
            let (words, store) = match step.origin {
                Origin::Load(arg) => (format!("@{arg}"), "!"),
                Origin::Broadcast(arg) => (format!("^{arg}"), "!"),
                Origin::Parameter(arg) => (format!("${arg}"), "!"),
                Origin::Constant(value) => (value.get::<f64>().unwrap().to_string(), "!"),
                Origin::Operation(Operation::Binary(Binary::Add, [a, b])) => {
                    (format!("#{a} #{b} +"), "!")
                }
                Origin::Operation(Operation::Binary(Binary::Mul, [a, b])) => {
                    (format!("#{a} #{b} *"), "!")
                }
                Origin::Operation(Operation::Binary(Binary::Max, [a, b])) => {
                    (format!("#{a} #{b} max"), "!")
                }
                Origin::Operation(Operation::Sum(a)) => (format!("#{a}"), "+!"),
                other => return Err(Error::unsupported(format!("{other:?}"))),
            };
            source.text += &format!(" {words}");
            source.text.extend(step.store.map(|arg| format!(" {store}{arg}")));
        }
        Ok(source)
    }
}

// SAFETY: the queues are those of `Calling`.
unsafe impl Backend for Stack {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Calling.queue(options, progress)
    }

    fn capacity(&self) -> usize {
        Calling.capacity()
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Images(self))
    }
}

impl ImageLoader for Stack {
    fn target(&self) -> Option<Target> {
        None
    }

    fn toolchain(&self) -> Arc<dyn Toolchain> {
        Arc::new(self.clone())
    }

    fn load(&self, _: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>> {
        self.loads.fetch_add(1, Relaxed);
        Ok(Arc::new(Lines(String::from_utf8_lossy(image).into_owned())))
    }
}

struct Lines(String);

impl LoadedModule for Lines {
    fn function(&self, name: &str) -> Result<Function> {
        let mut kernels = self.0.lines().flat_map(|line| line.split_once(':'));
        let missing = Error::entry_not_found(name, Vec::new());
        let (_, words) = kernels.find(|(known, _)| *known == name).ok_or(missing)?;
        Ok(Function::new(name, None, LaunchLimits::default(), Words(words.to_owned())))
    }
}

impl Words {
    pub fn run(&self, config: LaunchConfig, args: &[Arg]) {
        let scalar = |arg: &str| match &args[arg.parse::<usize>().unwrap()] {
            Arg::Scalar(value) => value.get::<f64>().unwrap(),
            other => panic!("{other:?} is no number"),
        };
        let array = |arg: &str| match args[arg.parse::<usize>().unwrap()] {
            Arg::Read(region) | Arg::Write(region) if region.element == ElementType::F64 => region,
            ref other => panic!("{other:?} is no array of f64"),
        };
        let Some(Arg::Scalar(len)) = args.last() else { panic!("the length is missing") };
        let words = || self.0.split_whitespace();
        words()
            .flat_map(|word| word.strip_prefix("+!"))
            .for_each(|arg| calling::write::<f64>(array(arg)).fill(0.0));
        for index in 0..len.get::<u64>().unwrap() as usize {
            let mut stack = Vec::<f64>::new();
            for word in words() {
                let mut binary =
                    |f: fn(f64, f64) -> f64| f(stack.pop().unwrap(), stack.pop().unwrap());
                let value = match word
                    .split_at(word.find(|c: char| c.is_ascii_digit()).unwrap_or(word.len()))
                {
                    ("+", _) => binary(|a, b| a + b),
                    ("*", _) => binary(|a, b| a * b),
                    ("max", _) => binary(f64::max),
                    ("@", arg) => calling::read(array(arg))[index],
                    ("^", arg) => calling::read(array(arg))[0],
                    ("$", arg) => scalar(arg),
                    ("#", entry) => stack[entry.parse::<usize>().unwrap()],
                    ("!", arg) => {
                        calling::write(array(arg))[index] = stack[stack.len() - 1];
                        continue;
                    }
                    ("+!", arg) => {
                        let block = index % config.grid[0] as usize;
                        calling::write::<f64>(array(arg))[block] += stack[stack.len() - 1];
                        continue;
                    }
                    _ => word.parse().unwrap(),
                };
                stack.push(value);
            }
        }
    }
}
