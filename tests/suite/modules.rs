//! Modules: kernels that share variables, which the host reads and writes in stream order.

use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Completion, Device, Error, Kernel, LaunchConfig, Module, ModuleBuilder, PinnedBuffer,
    Result,
};

use crate::support::{
    Rig, assert_fault, cpu_stream, does_not_apply, fault_behind_a_gate, is_amd, poll_once,
    runs_cuda,
};

const ONE: LaunchConfig = LaunchConfig::new([1; 3], [1; 3]);

fn builder() -> ModuleBuilder {
    let source = r#"
        __device__ int total = 40;
        __constant__ int weights[3] = {1, 2, 3};
        extern "C" __global__ void add(int i) { total += weights[i]; }
        extern "C" __global__ void get(int* out) { *out = total; }
        template <class T> __global__ void twice(T* x) { *x *= 2; }"#;
    Module::builder()
        .cuda(source)
        .instantiate("twice<float>")
        .cpu_variable("total", &[40])
        .cpu_variable("weights", &[1, 2, 3])
        .cpu_using("add", &["total", "weights"], |i: i32, total: &mut [i32], weights: &[i32]| {
            total[0] += weights[i as usize];
        })
        .cpu_using("get", &["total"], |out: &mut [i32], total: &[i32]| out[0] = total[0])
        .cpu("twice<float>", |x: &mut [f32]| x[0] *= 2.0)
}

fn add(module: &Module, index: i32) -> Result<Completion> {
    // SAFETY: it touches only the variables, and the tests order the launches that they compare.
    unsafe { module.kernel("add")?.launch(ONE, (index,)) }
}

async fn total(module: &Module) -> Result<i32> {
    Ok(module.variable("total")?.to_vec().await?[0])
}

#[tokio::test]
async fn kernels_and_the_host_share_the_variables_of_one_load() -> Result<()> {
    let rig = Rig::new().await;
    let (module, other) = (builder().load(&rig.device).await?, builder().load(&rig.device).await?);
    let (weights, mut out) = (module.variable::<i32>("weights")?, Buffer::<i32>::zeros(1)?);
    assert_eq!((weights.len(), weights.to_vec().await?), (3, vec![1, 2, 3]));
    add(&module, 1)?;
    // SAFETY: it writes one element.
    unsafe { module.kernel("get")?.launch(ONE, (&mut out,)) }?;
    weights.copy_from_slice(&[10, 20, 30]).await?;
    add(&module, 1)?;
    assert_eq!((out.to_vec().await?[0], total(&module).await?, total(&other).await?), (42, 62, 40));
    assert_eq!(module.variable::<u8>("total")?.to_vec().await?, 62i32.to_ne_bytes());
    Ok(())
}

#[tokio::test]
async fn a_template_instance_is_a_kernel_alone_and_in_a_module() -> Result<()> {
    let rig = Rig::new().await;
    let alone = Kernel::builder("times<float, 3>")
        .cuda("template <class T, int N> __global__ void times(T* x) { *x *= N; }")
        .cpu(|x: &mut [f32]| x[0] *= 3.0);
    let (alone, module) = (alone.load(&rig.device).await?, builder().load(&rig.device).await?);
    let mut x = Buffer::full(1, 7.0f32)?;
    for kernel in [alone, module.kernel("twice< float >")?] {
        // SAFETY: it touches one element.
        unsafe { kernel.launch(ONE, (&mut x,)) }?;
    }
    assert_eq!(x.to_vec().await?, [42.0]);
    Ok(())
}

#[tokio::test]
async fn copies_and_launches_on_other_streams_keep_their_order() -> Result<()> {
    let rig = Rig::new().await;
    let (module, [a, b, c]) = (builder().load(&rig.device).await?, rig.streams());
    let (weights, total) = (module.variable::<i32>("weights")?, module.variable::<i32>("total")?);
    let (tens, zeros) = (Buffer::full(3, 10)?, Buffer::<i32>::zeros(3)?);
    let mut seen = PinnedBuffer::<i32>::zeros(1).await?;
    rig.device.current_stream().completed().await?;

    let gate = Gate::hold(&a)?;
    a.in_scope(|| weights.copy_from(&tens))?;
    let launch = b.in_scope(|| add(&module, 0))?;
    let overwrite = c.in_scope(|| weights.copy_from(&zeros))?;
    let read = c.in_scope(|| total.copy_to(&mut seen))?;
    assert_eq!([launch.query()?, overwrite.query()?, read.query()?], [false; 3]);
    gate.open();
    assert_eq!((seen.read().await?[0], weights.to_vec().await?), (50, vec![0; 3]));
    Ok(())
}

#[tokio::test]
async fn a_graph_captures_launches_and_copies_and_keeps_the_module() -> Result<()> {
    let rig = Rig::new().await;
    let (module, stream) = (builder().load(&rig.device).await?, rig.stream());
    let _guard = stream.enter();
    let (weights, total) = (module.variable::<i32>("weights")?, module.variable::<i32>("total")?);
    let (mut input, mut out) = (Buffer::<i32>::zeros(3)?, Buffer::<i32>::zeros(1)?);
    let graph = stream.capture(|| {
        let read = poll_once(&mut Box::pin(total.to_vec())).map(|it| it.map(drop));
        let write = poll_once(&mut Box::pin(total.copy_from_slice(&[0])));
        for refused in [read, write] {
            assert!(matches!(refused, std::task::Poll::Ready(Err(Error::Capture { .. }))));
        }
        weights.copy_from(&input)?;
        add(&module, 2)?;
        total.copy_to(&mut out).map(drop)
    })?;
    assert_eq!(total.to_vec().await?, [40], "nothing has run");
    drop((module, weights, total));
    rig.device.trim().await?;
    for (weight, expected) in [(2, 42), (100, 142)] {
        input.fill(weight)?;
        graph.launch()?;
        assert_eq!(out.to_vec().await?, [expected]);
    }
    Ok(())
}

#[tokio::test]
async fn queued_work_and_a_variable_outlive_the_module() -> Result<()> {
    let rig = Rig::new().await;
    let (module, stream) = (builder().load(&rig.device).await?, rig.stream());
    let _guard = stream.enter();
    let (total, mut out) = (module.variable::<i32>("total")?, Buffer::<i32>::zeros(1)?);
    let gate = Gate::hold(&stream)?;
    add(&module, 1)?;
    drop(module);
    total.copy_to(&mut out)?;
    drop(total);
    gate.open();
    assert_eq!(out.to_vec().await?, [42]);
    Ok(())
}

#[tokio::test]
async fn wrong_names_sizes_and_devices_are_refused() -> Result<()> {
    let rig = Rig::new().await;
    let module = builder().load(&rig.device).await?;
    assert!(
        matches!(module.kernel("ad"), Err(Error::EntryNotFound { kernel, .. }) if kernel == "ad")
    );
    for name in ["totl", "add", "", "a\0b"] {
        assert!(
            matches!(module.variable::<u8>(name), Err(Error::VariableNotFound { .. })),
            "{name}"
        );
    }
    assert!(matches!(
        module.variable::<f64>("weights"),
        Err(Error::VariableSize { bytes: 12, .. })
    ));

    let (weights, mut short) = (module.variable::<i32>("weights")?, Buffer::<i32>::zeros(2)?);
    let slice = weights.copy_from_slice(&[0; 4]).await;
    for result in
        [slice, weights.copy_from(&short).map(drop), weights.copy_to(&mut short).map(drop)]
    {
        assert!(matches!(result, Err(Error::LengthMismatch { expected: 3, .. })), "{result:?}");
    }
    let elsewhere = cpu_stream(5).in_scope(|| Buffer::full(3, 1))?;
    assert!(matches!(weights.copy_from(&elsewhere), Err(Error::DeviceMismatch { .. })));
    // SAFETY: the launch is refused.
    let wide = unsafe { module.kernel("add")?.launch(ONE, (1i64,)) };
    assert!(matches!(wide, Err(Error::Arguments { .. })));
    assert_eq!(weights.to_vec().await?, [1, 2, 3]);
    Ok(())
}

#[tokio::test]
async fn a_cpu_body_must_fit_its_variables() -> Result<()> {
    let cpu = Device::open("cpu")?;
    for (wrong, words) in [
        (builder().cpu_using("k", &["totl"], |_: &[i32]| ()), r#"["total", "weights"]"#),
        (builder().cpu_using("k", &["total"], || ()), "a parameter for each variable"),
        (builder().cpu_using("k", &["total"], |_: &[f32]| ()), "not &[i32] or &mut [i32]"),
        (builder().cpu_using("k", &["total"; 2], |_: &mut [i32], _: &[i32]| ()), "twice"),
    ] {
        let error = wrong.load(&cpu).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    let bare = Module::builder().cuda("").load(&cpu).await?;
    assert!(matches!(bare.kernel("k"), Err(Error::NoBody { .. })));
    Ok(())
}

#[tokio::test]
async fn a_failed_launch_spoils_the_variables_that_it_may_have_written() -> Result<()> {
    let rig = Rig::new().await;
    let (module, [failing, other]) = (builder().load(&rig.device).await?, rig.streams());
    let (_guard, mut out) = (other.enter(), Buffer::<i32>::zeros(1)?);
    let gate = fault_behind_a_gate(&failing);
    let launch = failing.in_scope(|| add(&module, 0))?;
    gate.open();
    assert_fault(launch.await, "injected");
    // AMD's code objects do not tell which variables are constant.
    if !is_amd(&rig.device) {
        assert_eq!(module.variable::<i32>("weights")?.to_vec().await?, [1, 2, 3]);
    }
    assert_fault(total(&module).await, "injected");
    other.clear_fault()?;
    // SAFETY: it writes one element.
    assert_fault(unsafe { module.kernel("get")?.launch(ONE, (&mut out,)) }?.await, "injected");

    other.clear_fault()?;
    module.variable("total")?.copy_from_slice(&[7]).await?;
    add(&module, 0)?;
    assert_eq!(total(&module).await?, 8);
    Ok(())
}

#[tokio::test]
async fn a_graph_sees_the_fault_of_a_variable_that_was_looked_up_after_its_capture() -> Result<()> {
    let rig = Rig::new().await;
    let (module, [failing, other]) = (builder().load(&rig.device).await?, rig.streams());
    let (_guard, tens) = (other.enter(), Buffer::full(3, 10)?);
    let reads = other.capture(|| add(&module, 0).map(drop))?;
    let weights = module.variable::<i32>("weights")?;
    let reads_first = other.capture(|| add(&module, 0).and(weights.copy_from(&tens)).map(drop))?;
    let overwrites_first = other.capture(|| {
        module.variable("total")?.copy_from(&tens.view(..1)?)?;
        weights.copy_from(&tens).and(add(&module, 0)).map(drop)
    })?;
    for graph in [reads, reads_first] {
        overwrites_first.launch()?;
        assert_eq!(total(&module).await?, 20);
        let gate = fault_behind_a_gate(&failing);
        failing.in_scope(|| weights.copy_from(&tens))?;
        let launch = graph.launch()?;
        gate.open();
        assert_fault(launch.await, "injected");
        other.clear_fault().and(failing.clear_fault())?;
    }
    Ok(())
}

#[tokio::test]
async fn each_load_of_a_lone_kernel_starts_its_variables_afresh() -> Result<()> {
    let rig = Rig::new().await;
    if !runs_cuda(&rig.device) {
        does_not_apply("it needs a GPU or the emulator");
        return Ok(());
    }
    let source = r#"__device__ int n; extern "C" __global__ void next(int* out) { *out = ++n; }"#;
    let (mut alive, mut out) = (Vec::new(), Buffer::<i32>::zeros(1)?);
    for _ in 0..2 {
        let kernel = Kernel::builder("next").cuda(source).load(&rig.device).await?;
        for expected in [1, 2] {
            // SAFETY: it writes one element, and the launches are on one stream.
            unsafe { kernel.launch(ONE, (&mut out,)) }?;
            assert_eq!(out.to_vec().await?, [expected]);
        }
        alive.push(kernel);
    }
    Ok(())
}

#[tokio::test]
async fn each_unknown_name_lists_the_kernels_of_its_own_module() -> Result<()> {
    let cpu = Device::open("cpu")?;
    let load = async |name| Module::builder().cpu(name, || ()).load(&cpu).await;
    let (left, right) = (load("left").await?, load("right").await?);
    let errors = [&left, &right].map(|module| module.kernel("middle").unwrap_err());
    for (error, name) in errors.iter().zip(["left", "right"]) {
        assert!(matches!(error, Error::EntryNotFound { known, .. } if *known == [name]));
        let start = format!("no entry point \"middle\". The entry points are: {name}. ");
        assert!(error.to_string().starts_with(&start), "{error}");
    }
    Ok(())
}
