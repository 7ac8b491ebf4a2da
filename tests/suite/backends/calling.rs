//! A toy device that calls back. It keeps time, runs closures, and has arithmetic for `f32`.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use gpu_futures::backend::{
    Backend, BinaryOp, ClosureLoader, Distribution, Function, Gemm, Hold, HostBody, LaunchLimits,
    Loader, MatrixLayout, Memory, Progress, Queue, QueueOptions, Region, Timestamp, Timing, Work,
};
use gpu_futures::{Buffer, Device, ElementType, Error, Generator, Result, Stream};

pub struct Calling;

enum Step {
    Work(Work<'static>),
    Hold(mpsc::Receiver<()>),
    Timestamp(Arc<Time>),
    Mark(u64),
}

struct CallingQueue(mpsc::Sender<Step>);

// SAFETY: all memory comes from `Memory::host`, and the device is never lost.
unsafe impl Backend for Calling {
    fn queue(&self, _: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        let (sender, steps) = mpsc::channel();
        std::thread::spawn(move || drive(steps, &progress));
        Ok(Box::new(CallingQueue(sender)))
    }

    fn capacity(&self) -> usize {
        256 << 20
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Closures(self))
    }
}

impl ClosureLoader for Calling {
    fn function(&self, name: &str, body: &HostBody) -> Result<Function> {
        Ok(Function::new(name, None, LaunchLimits::default(), body.clone()))
    }
}

// SAFETY: `drive` takes the steps in order on one thread.
unsafe impl Queue for CallingQueue {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        Memory::host(bytes)
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        let is_known = match work {
            Work::Fill { .. } | Work::Copy { .. } | Work::Launch { .. } => true,
            Work::Random { to: floats, .. }
            | Work::Binary { to: floats, .. }
            | Work::Scale { to: floats, .. }
            | Work::Gemm { to: floats, .. }
            | Work::Sum { from: floats, .. } => floats.element == ElementType::F32,
            _ => false,
        };
        if !is_known {
            return Err(Error::unsupported(format!("this kind of {}", work.name())));
        }
        self.0.send(Step::Work(work.to_static())).unwrap();
        Ok(())
    }

    fn hold(&self) -> Result<Hold> {
        let (hold, released) = mpsc::channel();
        self.0.send(Step::Hold(released)).unwrap();
        Ok(Box::new(hold))
    }

    fn mark(&self, place: u64, _: bool) {
        self.0.send(Step::Mark(place)).unwrap();
    }

    fn timing(&self) -> Option<&dyn Timing> {
        Some(self)
    }
}

impl Timing for CallingQueue {
    fn timestamp(&self) -> Result<Arc<dyn Timestamp>> {
        let time = Arc::new(Time(OnceLock::new()));
        self.0.send(Step::Timestamp(Arc::clone(&time))).unwrap();
        Ok(time)
    }
}

struct Time(OnceLock<Instant>);

impl Timestamp for Time {
    fn elapsed_ms(&self, end: &dyn Timestamp) -> Result<f32> {
        let start = *self.0.wait();
        let end = *(end as &dyn Any).downcast_ref::<Self>().unwrap().0.wait();
        Ok(1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }
}

fn drive(steps: mpsc::Receiver<Step>, progress: &Progress) {
    let mut place = 1;
    for step in steps {
        match step {
            Step::Work(_) if progress.has_failed(place) => {}
            Step::Work(work) => {
                if catch_unwind(AssertUnwindSafe(|| run(&work))).is_err() {
                    progress.fail_until_cleared(
                        place,
                        Error::Fault { message: "a kernel panicked".into() },
                    );
                }
            }
            Step::Hold(released) => _ = released.recv(),
            Step::Timestamp(time) => _ = time.0.set(Instant::now()),
            Step::Mark(marked) => {
                progress.reach(marked);
                place = marked + 1;
            }
        }
    }
}

fn pointer<T>(region: Region) -> *mut [T] {
    let start = std::ptr::with_exposed_provenance_mut(region.address as usize);
    std::ptr::slice_from_raw_parts_mut(start, region.byte_len() / size_of::<T>())
}

fn read<'a, T>(region: Region) -> &'a [T] {
    // SAFETY: this is called for a region that the running work reads, as its type or as bytes.
    unsafe { &*pointer(region) }
}

fn write<'a, T>(region: Region) -> &'a mut [T] {
    // SAFETY: this is called for a region that the running work writes, as its type or as bytes,
    // and only one result is in use at a time.
    unsafe { &mut *pointer(region) }
}

fn run(work: &Work<'_>) {
    let each = |to, value: &dyn Fn(usize) -> f32| {
        write(to).iter_mut().enumerate().for_each(|(at, to)| *to = value(at));
    };
    let at = |region, index: usize| read::<f32>(region)[index];
    match *work {
        Work::Fill { to, value, .. } => {
            write(to)
                .chunks_mut(to.element.size())
                .for_each(|to| to.copy_from_slice(value.bytes()));
        }
        Work::Copy { to, from, .. } => write::<u8>(to).copy_from_slice(read(from)),
        // SAFETY: the launch is due to run.
        Work::Launch { ref function, ref args, .. } => unsafe {
            function.handle::<HostBody>().unwrap().call(args)
        },
        Work::Random { to, seed, position, distribution, .. } => {
            write(to).copy_from_slice(&draw(to.len, seed, position, distribution).unwrap());
        }
        Work::Binary { op: BinaryOp::Add, to, left, right, .. } => {
            each(to, &|i| at(left, i) + at(right, i));
        }
        Work::Binary { to, left, right, .. } => each(to, &|i| at(left, i) * at(right, i)),
        Work::Scale { to, from, factor, .. } => {
            each(to, &|i| at(from, i) * factor.get::<f32>().unwrap());
        }
        Work::Gemm { to, left, right, gemm, .. } => {
            multiply(write(to), read(left), read(right), gemm)
        }
        Work::Sum { to, from, .. } => {
            let partials = write::<f64>(to);
            partials.fill(0.0);
            partials[0] = read::<f32>(from).iter().copied().map(f64::from).sum();
        }
        _ => unreachable!("`submit` refuses the rest"),
    }
}

fn multiply(to: &mut [f32], left: &[f32], right: &[f32], gemm: Gemm) {
    for matrix in 0..gemm.batch {
        let index = |layout: MatrixLayout, row: usize, column: usize| {
            let [major, minor] = if layout.is_transposed { [column, row] } else { [row, column] };
            matrix * layout.stride + major * layout.leading + minor
        };
        for row in 0..gemm.shape.rows {
            for column in 0..gemm.shape.columns {
                let term = |k| left[index(gemm.left, row, k)] * right[index(gemm.right, k, column)];
                let sum: f32 = (0..gemm.shape.inner).map(term).sum();
                let to = &mut to[index(gemm.to, row, column)];
                let kept = if gemm.beta == 0.0 { 0.0 } else { gemm.beta as f32 * *to };
                *to = gemm.alpha as f32 * sum + kept;
            }
        }
    }
}

/// Leaves the generator's arithmetic to a CPU device.
fn draw(len: usize, seed: u64, position: u64, distribution: Distribution) -> Result<Vec<f32>> {
    let _guard = Stream::new(&Device::open("cpu:7")?)?.enter();
    let (mut generator, mut buffer) = (Generator::new(seed), Buffer::zeros(len)?);
    generator.set_position(position);
    match distribution {
        Distribution::Uniform { low, high, .. } => {
            generator.uniform(&mut buffer, low.get().unwrap()..high.get().unwrap())
        }
        Distribution::Normal { mean, std, .. } => {
            generator.normal(&mut buffer, mean.get().unwrap(), std.get().unwrap())
        }
        _ => Err(Error::unsupported("this distribution")),
    }?;
    futures::executor::block_on(buffer.to_vec())
}
