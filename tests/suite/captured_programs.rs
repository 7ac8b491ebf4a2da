//! A program's run inside a capture.

use gpu_futures::program::{Bindings, KernelArg, ProgramBuilder};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Error, Kernel, LaunchConfig, Parameter, Result};

use crate::program_results::SCHEDULERS;
use crate::programs::{LEN, branching, build, expected, load, run};
use crate::support::{Rig, cpu_stream};

#[tokio::test]
async fn runs_can_be_captured() -> Result<()> {
    let rig = Rig::new().await;
    let executable = load(&branching(), &rig.device).await?;
    for scheduler in SCHEDULERS {
        let (mut x, mut y) = (Buffer::zeros(LEN)?, Buffer::zeros(LEN)?);
        let graph =
            rig.stream().capture(|| run((&executable, scheduler), &x, 2.0, &mut y).map(drop))?;
        x.fill(3.0)?;
        assert_eq!((graph.len(), y.to_vec().await?), (3, vec![0.0; LEN]));
        graph.launch()?;
        assert_eq!(y.to_vec().await?, expected(3.0, 2.0));
    }
    Ok(())
}

#[tokio::test]
async fn a_run_that_fails_in_a_capture_fails_the_capture() -> Result<()> {
    // The second kernel's result does not fit the device, and the sum comes before it.
    let define = |p: &ProgramBuilder| {
        let x = p.input::<f32>("x", LEN);
        let total = x.sum();
        p.output("total", total);
        let args = [KernelArg::read(total), KernelArg::write(1 << 50)];
        let kernel = Kernel::builder("huge").cpu(|_: &[f32], _: &mut [f32]| ());
        // SAFETY: a CPU body.
        let [huge] = unsafe { p.kernel::<f32, 1>(&kernel, LaunchConfig::for_len(1), &args) };
        p.output("y", huge.sum());
    };
    let stream = cpu_stream(5);
    let _guard = stream.enter();
    let executable = load(&build(define)?, stream.device()).await?;
    for scheduler in SCHEDULERS {
        let (mut x, mut y, mut total) =
            (Buffer::full(LEN, 1.0f32)?, Buffer::<f32>::zeros(1)?, Buffer::<f32>::zeros(1)?);
        let captured = stream.capture(|| {
            x.fill(2.0)?;
            let mut bindings = Bindings::new();
            bindings.input("x", &x).output("y", &mut y).output("total", &mut total);
            assert!(matches!(
                executable.run(scheduler, &mut bindings),
                Err(Error::OutOfMemory { .. })
            ));
            drop(bindings);
            y.copy_from(&x.view(..1)?).map(drop)
        });
        assert!(matches!(captured, Err(Error::OutOfMemory { .. })), "{captured:?}");
        assert_eq!((total.to_vec().await?, y.to_vec().await?), (vec![0.0], vec![0.0]));
    }
    Ok(())
}

#[tokio::test]
async fn a_run_that_joins_a_capture_through_one_buffer_is_captured_whole() -> Result<()> {
    let rig = Rig::new().await;
    let define = |p: &ProgramBuilder| {
        p.output("y", p.input::<f32>("late", LEN) + p.input::<f32>("early", LEN).sum());
    };
    let executable = load(&build(define)?, &rig.device).await?;
    let [root, other] = rig.streams();
    for scheduler in SCHEDULERS {
        let [mut early, mut late, mut y] = [(); 3].map(|()| Buffer::<f32>::zeros(LEN).unwrap());
        let graph = root.capture(|| {
            late.fill(1.0)?;
            let mut bindings = Bindings::new();
            bindings.input("early", &early).input("late", &late).output("y", &mut y);
            other.in_scope(|| executable.run(scheduler, &mut bindings)).map(drop)
        })?;
        early.fill(2.0)?;
        graph.launch()?;
        assert_eq!(y.to_vec().await?, [2.0 * LEN as f32 + 1.0; LEN], "{scheduler:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_graph_updates_a_program_s_parameter_and_buffers() -> Result<()> {
    let rig = Rig::new().await;
    let executable = load(&branching(), &rig.device).await?;
    for scheduler in SCHEDULERS {
        let gain = Parameter::new(2.0f32);
        let [x, other] = [3.0f32, 4.0].map(|value| Buffer::full(LEN, value).unwrap());
        let mut y = Buffer::<f32>::zeros(LEN)?;
        let graph = rig.stream().capture(|| {
            let mut bindings = Bindings::new();
            bindings.input("x", &x).parameter("gain", &gain).output("y", &mut y);
            executable.run(scheduler, &mut bindings).map(drop)
        })?;
        graph.launch()?;
        assert_eq!(y.to_vec().await?, expected(3.0, 2.0));
        graph.set(&gain, 7.0)?;
        graph.rebind(&x, &other)?;
        graph.launch()?;
        assert_eq!(y.to_vec().await?, expected(4.0, 7.0), "{scheduler:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_run_is_captured_on_a_stream_that_has_real_work_pending() -> Result<()> {
    let rig = Rig::new().await;
    let executable = load(&branching(), &rig.device).await?;
    let [root, busy] = rig.streams();
    let x = Buffer::full(LEN, 3.0)?;
    let mut y = Buffer::zeros(LEN)?;
    for scheduler in SCHEDULERS {
        let gate = Gate::hold(&busy)?;
        let graph = root.capture(|| {
            busy.in_scope(|| run((&executable, scheduler), &x, 2.0, &mut y)).map(drop)
        })?;
        gate.open();
        y.fill(0.0)?;
        graph.launch()?;
        assert_eq!(y.to_vec().await?, expected(3.0, 2.0));
    }
    Ok(())
}
