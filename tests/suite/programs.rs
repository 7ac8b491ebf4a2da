//! Registering, compiling, binding and scheduling programs.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use futures::future::try_join_all;
use gpu_futures::program::{
    Bindings, Compiler, Executable, KernelArg, MAX_NODES, Program, ProgramBuilder, Scheduler,
};
use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Completion, Device, Error, Generator, Kernel, KernelBuilder, LaunchConfig, Result,
    Target, ops,
};

use crate::backends::polled_device;
use crate::program_results::SCHEDULERS;
use crate::support::{PATIENCE, Rig, cpu_stream, isolated, poll_once};

pub const LEN: usize = 10 * 20;

pub fn build(define: impl FnOnce(&ProgramBuilder)) -> Result<Program> {
    let builder = Program::builder();
    define(&builder);
    builder.build()
}

fn addition() -> Program {
    build(|p| p.output("z", p.input::<f32>("x", LEN) + p.input("y", LEN))).unwrap()
}

/// `y = gain * x + sum(x) - sum(x * x)`, which has branches and temporaries.
pub fn branching() -> Program {
    let define = |p: &ProgramBuilder| {
        let x = p.input::<f32>("x", LEN);
        p.output("y", x * p.parameter("gain") + x.sum() - (x * x).sum());
    };
    build(define).unwrap()
}

pub fn expected(x: f32, gain: f32) -> Vec<f32> {
    vec![gain * x + LEN as f32 * (x - x * x); LEN]
}

pub async fn load(program: &Program, device: &Device) -> Result<Executable> {
    let compiler = Compiler::new();
    compiler.load(compiler.register(program), device).await
}

pub fn run(
    (executable, scheduler): (&Executable, Scheduler),
    x: &Buffer<f32>,
    gain: f32,
    y: &mut Buffer<f32>,
) -> Result<Completion> {
    executable.run(scheduler, Bindings::new().input("x", x).parameter("gain", gain).output("y", y))
}

#[tokio::test]
async fn compiled_addition_equals_the_built_in_one_and_is_compiled_once() -> Result<()> {
    let (_rig, compiler, mut generator) = (Rig::new().await, Compiler::new(), Generator::new(1));
    let [mut x, mut y, mut z, mut sum] = [(); 4].map(|()| Buffer::<f32>::zeros(LEN).unwrap());
    generator.uniform(&mut x, 0.0..1.0)?;
    generator.uniform(&mut y, 0.0..1.0)?;
    ops::add(&mut sum, &x, &y)?;

    let key = compiler.register(&addition());
    assert_eq!((compiler.register(&addition()), compiler.stats().programs), (key, 1));
    assert_ne!(branching().key(), key);
    for scheduler in SCHEDULERS {
        z.fill(-1.0)?;
        let mut bindings = Bindings::new();
        bindings.output("z", &mut z).input("y", &y).input("x", &x);
        let run = compiler.run(key, scheduler, &mut bindings);
        fn is_send<T: Send>(_: &T) {}
        is_send(&run);
        run.await?.await?;
        assert_eq!(z.to_vec().await?, sum.to_vec().await?);
    }
    assert_eq!((compiler.stats().compiles, compiler.stats().hits), (1, 2));

    compiler.clear();
    let unknown = compiler.run(key, Scheduler::Sequential, &mut Bindings::new()).await;
    assert_eq!(unknown.unwrap_err(), Error::UnknownProgram { key: key.to_string() });
    Ok(())
}

#[tokio::test]
async fn first_uses_compile_once_for_a_target_even_if_the_first_is_cancelled() -> Result<()> {
    let (compiler, devices) = (Compiler::new(), [Device::open("cpu:1")?, Device::open("cpu:2")?]);
    assert_eq!(devices[0].target()?, Target::Host);
    let key = compiler.register(&branching());
    let _ = poll_once(&mut Box::pin(compiler.load(key, &devices[0])));
    let loaded = try_join_all((0..32).map(|n| compiler.load(key, &devices[n % 2]))).await?;
    assert_eq!((loaded[0].device(), loaded[1].device()), (&devices[0], &devices[1]));
    assert_eq!(compiler.stats().compiles, 1);
    Ok(())
}

#[tokio::test]
async fn a_device_without_a_target_is_unsupported() -> Result<()> {
    let refused = load(&addition(), &polled_device()).await;
    assert!(matches!(refused, Err(Error::Unsupported { what }) if what.contains("polled")));
    Ok(())
}

#[tokio::test]
async fn wrong_bindings_name_the_culprit_and_queue_nothing() -> Result<()> {
    let rig = Rig::new().await;
    let executable = load(&branching(), &rig.device).await?;
    let (x, mut y) = (Buffer::full(LEN, 1.0f32)?, Buffer::full(LEN, 5.0f32)?);
    let (short, whole) = (x.view(1..)?, Buffer::full(LEN, 1)?);
    let elsewhere = cpu_stream(6).in_scope(|| Buffer::full(LEN, 1.0f32))?;
    macro_rules! refused {
        ($($method:ident($($arg:expr),*)).* => $message:expr) => {
            let mut bindings = Bindings::new();
            bindings.output("y", &mut y)$(.$method($($arg),*))*;
            let error = executable.run(Scheduler::Replay, &mut bindings).unwrap_err().to_string();
            assert!(error.contains($message), "{error}");
        };
    }
    refused!(parameter("gain", 1f32) => r#""x": this input is not bound"#);
    refused!(input("x", &x) => r#""gain": this parameter is not bound"#);
    refused!(input("x", &x).parameter("gain", 1f32).input("w", &x) => r#""w": the program has no"#);
    refused!(input("x", &x).parameter("gain", 1f32).input("x", &x) => r#""x": it is bound twice"#);
    refused!(input("x", &x).parameter("gain", 1f64) => r#""gain": it is f64, but must be f32"#);
    refused!(input("x", &whole).parameter("gain", 1f32) => r#""x": it is i32, but must be f32"#);
    refused!(input("x", &x).input("gain", &x) => r#""gain": it is bound with `input`"#);
    refused!(input("x", &short).parameter("gain", 1f32) => r#""x" has 199 elements"#);
    refused!(input("x", &elsewhere).parameter("gain", 1f32) => r#""x" is on cpu:6"#);
    assert_eq!(y.to_vec().await?, [5.0; LEN]);
    Ok(())
}

#[test]
fn mistakes_in_building_are_errors() {
    let message = |define: &dyn Fn(&ProgramBuilder)| build(define).unwrap_err().to_string();
    let other = Program::builder();
    let foreign = other.input::<f32>("x", 1);
    assert!(message(&|_| ()).contains("no output"));
    assert!(message(&|p| p.output("x", p.input::<f32>("x", 1))).contains(r#"name "x""#));
    assert!(message(&|p| p.output("y", p.constant(1.0) + foreign)).contains("another builder"));
    assert!(message(&|p| p.output("y", p.input::<f64>("x", usize::MAX))).contains("overflow"));
    let uneven = |p: &ProgramBuilder| p.output("z", p.input::<i32>("x", 2) * p.input("y", 3));
    assert!(message(&uneven).contains("Mul (node 2) has 3 elements, but must have 2"));

    let chain = |len| build(|p| p.output("y", (1..len).fold(p.input::<i32>("x", 1), |x, _| -x)));
    assert!(chain(MAX_NODES).is_ok());
    assert!(chain(MAX_NODES + 1).unwrap_err().to_string().contains("more than 1048576 nodes"));
}

#[tokio::test]
async fn names_are_only_names() -> Result<()> {
    let (rig, name) = (Rig::new().await, "*/ \"; #error \0 ../../é\n");
    let program = build(|p| p.output("", p.input::<i32>(name, 2) * 2))?;
    let (x, mut y) = (Buffer::full(2, 4)?, Buffer::<i32>::zeros(2)?);
    let executable = load(&program, &rig.device).await?;
    executable.run(Scheduler::Sequential, Bindings::new().input(name, &x).output("", &mut y))?;
    assert_eq!(y.to_vec().await?, [8, 8]);
    Ok(())
}

#[tokio::test]
async fn chains_fuse_and_unused_work_is_dropped() -> Result<()> {
    let device = Device::open("cpu")?;
    let chain = build(|p| {
        let (x, gain) = (p.input::<f32>("x", LEN), p.parameter("gain"));
        let _unused = x.sum();
        let y = (x * gain + 1.0).tanh().max(x);
        p.output("y", y);
        p.output("norm", (y * y).sum());
    })?;
    assert_eq!(load(&chain, &device).await?.launches(), 1);
    assert_eq!(load(&branching(), &device).await?.launches(), 3);
    Ok(())
}

#[tokio::test]
async fn a_very_deep_chain_needs_neither_stack_nor_memory() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let rig = Rig::new().await;
    let program = build(|p| {
        let gain = p.parameter::<f32>("gain");
        p.output("y", (0..100_000).fold(p.input::<f32>("x", LEN), |x, _| x + gain));
    })?;
    let executable = load(&program, &rig.device).await?;
    let (x, mut y) = (Buffer::full(LEN, 1.0)?, Buffer::zeros(LEN)?);
    for (scheduler, gain) in SCHEDULERS.into_iter().zip([1.0, 2.0, 3.0]) {
        run((&executable, scheduler), &x, gain, &mut y)?;
        assert_eq!(y.to_vec().await?, [1.0 + 100_000.0 * gain; LEN]);
    }
    assert!(rig.device.memory_stats().peak <= 5 * LEN * 4);
    Ok(())
}

#[tokio::test]
async fn hundreds_of_inputs_are_cut_into_passes() -> Result<()> {
    let (rig, names) = (Rig::new().await, Vec::from_iter((0..600).map(|n| format!("x{n}"))));
    let program = build(|p| {
        p.output("y", names.iter().map(|x| p.input::<i32>(x, 5)).reduce(|a, b| a + b).unwrap());
    })?;
    let (x, mut y, mut bindings) = (Buffer::full(5, 2)?, Buffer::<i32>::zeros(5)?, Bindings::new());
    names.iter().rev().for_each(|name| _ = bindings.input(name, &x));
    load(&program, &rig.device).await?.run(Scheduler::Replay, bindings.output("y", &mut y))?;
    assert_eq!(y.to_vec().await?, [1200; 5]);
    Ok(())
}

/// `out[i] = gain * x[n - 1 - i]`, for the first half of `out`.
fn mirror() -> KernelBuilder {
    let source = r#"extern "C" __global__ void mirror(const float* x, float* out, float gain, unsigned n) {
        unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n / 2) out[i] = gain * x[n - 1 - i];
    }"#;
    Kernel::builder("mirror").cuda(source).cpu(|x: &[f32], out: &mut [f32], gain: f32, n: u32| {
        let half = out.iter_mut().take(n as usize / 2);
        half.zip(x.iter().rev()).for_each(|(out, x)| *out = gain * x);
    })
}

fn mirrored(kernel: &KernelBuilder, n: KernelArg<'static>) -> Result<Program> {
    build(|p| {
        let (x, gain) = (p.input::<f32>("x", 4), p.parameter::<f32>("gain"));
        let args = [KernelArg::read(x + 1.0), KernelArg::write(4), KernelArg::parameter(gain), n];
        // SAFETY: both buffers have four elements.
        let [out] = unsafe { p.kernel::<f32, 1>(kernel, LaunchConfig::for_len(4), &args) };
        p.output("y", out + out.sum());
    })
}

#[tokio::test]
async fn a_users_kernel_is_a_node() -> Result<()> {
    let (rig, four) = (Rig::new().await, KernelArg::constant(4u32));
    let executable = load(&mirrored(&mirror(), four)?, &rig.device).await?;
    let (x, mut y) = (Buffer::from_slice(&[0.0, 1.0, 2.0, 3.0]).await?, Buffer::zeros(4)?);
    for (scheduler, gain) in SCHEDULERS.into_iter().zip([1.0, 2.0, 3.0]) {
        drop([Buffer::full(4, 9.0f32)?, Buffer::full(4, 9.0f32)?]);
        run((&executable, scheduler), &x, gain, &mut y)?;
        assert_eq!(y.to_vec().await?, [11.0, 10.0, 7.0, 7.0].map(|y| y * gain));
    }

    let key = |kernel: KernelBuilder| mirrored(&kernel, four).unwrap().key();
    let capturing = |value| mirror().cpu(move |out: &mut [f32]| out.fill(value));
    assert_eq!(key(mirror()), executable.key());
    assert_ne!(key(mirror().option("-DUNUSED")), executable.key());
    assert_ne!(key(capturing(1.0)), key(capturing(2.0)));

    let mistyped = load(&mirrored(&mirror(), KernelArg::constant(4u64))?, &rig.device).await;
    assert!(matches!(mistyped, Err(Error::Arguments { kernel, .. }) if kernel == "mirror"));
    assert!(matches!(mirrored(&mirror(), KernelArg::write(1)), Err(Error::Arguments { .. })));
    let bodiless = load(&mirrored(&Kernel::builder("mirror"), four)?, &rig.device).await;
    assert!(matches!(bodiless, Err(Error::NoBody { .. })));
    Ok(())
}

#[tokio::test]
async fn parallel_branches_really_overlap() -> Result<()> {
    // Each of the two kernels ends well only if the other starts before it ends.
    let ((to_a, from_b), (to_b, from_a)) = (mpsc::channel(), mpsc::channel());
    let program = build(|p| {
        let [a, b] = [(to_b, from_b), (to_a, from_a)].map(|(sender, receiver)| {
            let receiver = Mutex::new(receiver);
            let kernel = Kernel::builder("meet").cpu(move |out: &mut [i32]| {
                sender.send(1).unwrap();
                out[0] = receiver.lock().unwrap().recv_timeout(PATIENCE).unwrap();
            });
            // SAFETY: it has only a CPU body.
            unsafe {
                p.kernel::<i32, 1>(&kernel, LaunchConfig::for_len(1), &[KernelArg::write(1)])[0]
            }
        });
        p.output("y", a + b);
    })?;
    let stream = cpu_stream(3);
    let (executable, _guard) = (load(&program, stream.device()).await?, stream.enter());
    let mut y = Buffer::<i32>::zeros(1)?;
    executable.run(Scheduler::Parallel, Bindings::new().output("y", &mut y))?.await?;
    assert_eq!(y.to_vec().await?, [2]);
    Ok(())
}

#[tokio::test]
async fn a_run_is_ordered_as_one_launch_and_holds_up_no_other_stream() -> Result<()> {
    let rig = Rig::new().await;
    let executable = load(&branching(), &rig.device).await?;
    let [held, free] = rig.streams();
    for scheduler in SCHEDULERS {
        let [mut x, other, mut y, mut z] = [(); 4].map(|()| Buffer::full(LEN, 2.0).unwrap());
        let gate = Gate::hold(&held)?;
        held.in_scope(|| x.fill(3.0))?;
        let pending = held.in_scope(|| run((&executable, scheduler), &x, 1.0, &mut y))?;
        // On a GPU the forks of `held` fill the hardware queues.
        if rig.device.target()? == Target::Host {
            free.in_scope(|| run((&executable, scheduler), &other, 1.0, &mut z))?.await?;
        }
        free.in_scope(|| x.fill(0.0))?;
        assert!(!pending.query()?);
        gate.open();
        assert_eq!(free.scope(y.to_vec()).await?, expected(3.0, 1.0));
    }
    Ok(())
}

#[tokio::test]
async fn replay_follows_the_bindings_and_keeps_no_buffer() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let (rig, compiler) = (Rig::new().await, Compiler::new());
    let executable = compiler.load(compiler.register(&branching()), &rig.device).await?;
    let replay = (&executable, Scheduler::Replay);
    let (mut x, mut y) = (Buffer::zeros(LEN)?, Buffer::zeros(LEN)?);
    for value in [1.0, 2.0, 3.0] {
        x.fill(value)?;
        run(replay, &x, 2.0, &mut y)?;
        assert_eq!(y.to_vec().await?, expected(value, 2.0));
    }
    assert_eq!(compiler.stats().graphs, 1);

    for step in 0..30 {
        let (x, gain) = (Buffer::full(LEN, 4.0)?, step as f32);
        run(replay, &x, gain, &mut y)?;
        assert_eq!(y.to_vec().await?, expected(4.0, gain));
    }
    // The buffers swap their roles, and then the output is a view.
    run(replay, &y, -1.0, &mut x)?;
    assert_eq!(x.to_vec().await?, expected(expected(4.0, 29.0)[0], -1.0));
    let mut both = Buffer::full(2 * LEN, 3.0f32)?;
    let mut second_half = both.view_mut(LEN..)?;
    x.fill(1.0)?;
    let mut bindings = Bindings::new();
    bindings.input("x", &x).parameter("gain", 5.0f32).output("y", &mut second_half);
    executable.run(Scheduler::Replay, &mut bindings)?;
    drop(bindings);
    assert_eq!(both.to_vec().await?, [vec![3.0; LEN], expected(1.0, 5.0)].concat());
    drop(both);
    assert_eq!(compiler.stats().graphs, 1);
    drop((x, y));
    assert_eq!(rig.device.memory_stats().in_use, 0);
    Ok(())
}

#[tokio::test]
async fn replay_follows_its_temporaries_and_a_kernel_s_zeroed_output() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let add_one = Kernel::builder("add_one").cpu(|x: &[f32], y: &mut [f32]| {
        y.iter_mut().zip(x).for_each(|(y, x)| *y += x + 1.0);
    });
    let program = build(|p| {
        let args = [
            KernelArg::read(p.input::<f32>("x", LEN) * p.parameter("gain")),
            KernelArg::write(LEN),
        ];
        // SAFETY: it has only a CPU body.
        let [y] = unsafe { p.kernel::<f32, 1>(&add_one, LaunchConfig::for_len(1), &args) };
        p.output("y", y);
    })?;
    let stream = cpu_stream(0);
    let _guard = stream.enter();
    let executable = load(&program, stream.device()).await?;
    // Each round's buffers take the block that the last round's temporary has left, and keep it.
    let mut rounds = Vec::new();
    for round in 0..5 {
        let x = Buffer::full(LEN, round as f32)?;
        let mut y = Buffer::full(LEN, 100.0f32)?;
        run((&executable, Scheduler::Replay), &x, 2.0, &mut y)?;
        rounds.push((x, y));
    }
    for (round, (x, y)) in rounds.iter().enumerate() {
        assert_eq!(x.to_vec().await?, [round as f32; LEN]);
        assert_eq!(y.to_vec().await?, [2.0 * round as f32 + 1.0; LEN]);
    }
    Ok(())
}

#[tokio::test]
async fn a_stream_covers_the_forks_of_a_run_that_is_cancelled() -> Result<()> {
    let define = |p: &ProgramBuilder| {
        for (input, output) in [("a", "c"), ("b", "d")] {
            p.output(output, (0..1000).fold(p.input::<i32>(input, 1), |x, _| (x + 1).sum()));
        }
    };
    let (compiler, stream, writer) = (Compiler::new(), cpu_stream(5), cpu_stream(5));
    let key = compiler.register(&build(define)?);
    compiler.load(key, stream.device()).await?;
    let _guard = stream.enter();
    // One input or the other holds up the fork, and leaves the caller's stream free.
    for held in 0..2 {
        let [a, b, mut c, mut d] = [(); 4].map(|()| Buffer::full(1, 5).unwrap());
        let (mut inputs, gate) = ([a, b], Gate::hold(&writer)?);
        writer.in_scope(|| inputs[held].fill(6))?;
        let mut bindings = Bindings::new();
        bindings
            .input("a", &inputs[0])
            .input("b", &inputs[1])
            .output("c", &mut c)
            .output("d", &mut d);
        let run = compiler.run(key, Scheduler::Parallel, &mut bindings);
        let _ = tokio::time::timeout(Duration::from_millis(20), run).await;
        let end = tokio::time::timeout(Duration::from_millis(20), stream.completed()).await;
        assert!(end.is_err(), "the stream has ended before the run's held launches");
        gate.open();
        stream.completed().await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_input_that_nothing_reads_passes_no_fault_on() -> Result<()> {
    let program = build(|p| {
        let _ = p.input::<i32>("unused", 1);
        p.output("y", p.input::<i32>("x", 1) + 1);
    })?;
    let [stream, faulted] = [cpu_stream(4), cpu_stream(4)];
    let _guard = stream.enter();
    let executable = load(&program, stream.device()).await?;
    let [x, mut y, mut unused] = [1, 0, 0].map(|value| Buffer::full(1, value).unwrap());
    gpu_futures::testing::fault(&faulted)?;
    assert!(faulted.in_scope(|| unused.fill(1))?.await.is_err());
    for scheduler in SCHEDULERS {
        let mut bindings = Bindings::new();
        bindings.input("unused", &unused).input("x", &x).output("y", &mut y);
        executable.run(scheduler, &mut bindings)?.await?;
    }
    assert_eq!(y.to_vec().await?, [2]);
    faulted.clear_fault()
}
