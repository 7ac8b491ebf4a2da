//! The suite that holds all devices to one behaviour, and the abilities that a device may lack.

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::testing::{conformance, fault};
use gpu_futures::{
    Buffer, Device, Error, Event, Generator, Kernel, LaunchConfig, Result, Stream, Writes,
};

use super::polled::{Flaw, Polled};
use super::{calling, polled_device};
use crate::support::{Rig, assert_fault, cpu_stream, isolated};

fn names(checks: &[(&'static str, String)]) -> Vec<&'static str> {
    checks.iter().map(|(name, _)| *name).collect()
}

#[test]
fn the_best_device_conforms() {
    let _rig = Rig::blocking();
    if isolated() {
        let report = conformance(&Device::best().unwrap());
        assert!(report.failed.is_empty(), "{report}");
        let is_cpu = Device::best().unwrap().to_string().starts_with("cpu");
        assert!(report.skipped.is_empty() || !is_cpu, "{report}");
    }
}

#[test]
fn a_polled_device_with_the_least_conforms() {
    let report = conformance(&polled_device());
    assert!(report.failed.is_empty() && report.passed.len() >= 20, "{report}");
    assert!(report.to_string().contains("skipped events_keep_time: this device does not support"));
    assert!(names(&report.skipped).contains(&"matrices_multiply"));
}

#[test]
fn a_device_that_calls_back_conforms() {
    let report = conformance(&Device::from_backend("calling", calling::Calling).unwrap());
    assert!(report.failed.is_empty(), "{report}");
    let lacking = [
        "integers_match_the_cpu",
        "nonzero_fills_match_the_cpu_in_every_type",
        "integer_arithmetic_wraps",
        "integers_sum_exactly",
    ];
    assert_eq!(names(&report.skipped), lacking);
}

#[test]
fn a_queue_that_could_never_report_is_refused_at_opening() {
    let error = Device::from_backend("silent", Polled(Some(Flaw::NeverReports))).unwrap_err();
    assert!(
        matches!(&error, Error::Invalid { reason, .. } if reason.contains("`Polling`")),
        "{error}"
    );
}

#[test]
fn the_suite_finds_flaws() {
    for (flaw, check) in [
        (Flaw::CopiesTooLittle, "copies_keep_every_byte"),
        (Flaw::FillsTooLittle, "fills_touch_only_their_range"),
        (Flaw::CannotCopy, "copies_keep_every_byte"),
    ] {
        let report = conformance(&Device::from_backend("flawed", Polled(Some(flaw))).unwrap());
        assert!(names(&report.failed).contains(&check), "{report}");
    }
}

#[tokio::test]
async fn what_a_device_lacks_is_unsupported_and_leaves_it_usable() {
    let device = polled_device();
    let _guard = device.default_stream().enter();
    let mut buffer = Buffer::full(2, 1.0f32).unwrap();
    let errors = [
        Event::timed().record().unwrap_err(),
        Generator::new(0).normal(&mut buffer, 0.0, 1.0).unwrap_err(),
        Kernel::builder("any").cpu(|| ()).load(&device).await.unwrap_err(),
        device.target().unwrap_err(),
    ];
    assert!(errors.iter().all(|error| matches!(error, Error::Unsupported { .. })), "{errors:?}");
    assert_eq!(buffer.to_vec().await.unwrap(), [1.0; 2]);
}

#[tokio::test]
async fn a_back_end_gets_only_the_kinds_of_launch_that_it_has_turned_on() -> Result<()> {
    let device = Device::from_backend("calling", calling::Calling)?;
    let _guard = device.default_stream().enter();
    let body = |x: Option<&mut [u8]>| x.into_iter().for_each(|x| x[0] += 1);
    let kernel = Kernel::builder("count").cpu(body).load(&device).await?;
    let (plain, mut x) = (LaunchConfig::for_len(1), Buffer::<u8>::zeros(1)?);
    macro_rules! launch {
        ($config:expr, $arg:expr) => {
            // SAFETY: a CPU body asks for no promise.
            unsafe { kernel.launch($config, ($arg,)) }.map(drop)
        };
    }
    for (result, what) in [
        (launch!(plain.cooperative(), &mut x), "cooperative"),
        (launch!(plain.cluster([1; 3]), &mut x), "clusters"),
        (launch!(plain.programmatic(), &mut x), "programmatic"),
        (launch!(plain, Writes([&mut x])), "addresses"),
        (kernel.occupancy(plain).map(drop), "occupancy"),
        (kernel.attributes().map(drop), "attributes"),
    ] {
        let error = result.unwrap_err();
        assert!(matches!(error, Error::Unsupported { .. }) && error.to_string().contains(what));
    }
    launch!(plain, None::<&mut Buffer<u8>>)?;
    launch!(plain, Some(&mut x))?;
    assert_eq!(x.to_vec().await?, [1]);
    Ok(())
}

#[tokio::test]
async fn a_registered_type_opens_by_name_and_times_its_work() {
    if !isolated() {
        return;
    }
    assert!(matches!(Device::open("npu:0"), Err(Error::UnknownDevice { .. })));
    let open = |index| match index {
        0 | 1 => Ok(calling::Calling),
        _ => Err(Error::DeviceUnavailable { device: format!("npu:{index}"), reason: "two".into() }),
    };
    Device::register("NPU", open).unwrap();
    for taken_or_malformed in ["npu", "cpu", "gpu", "", "a:b"] {
        assert!(matches!(Device::register(taken_or_malformed, open), Err(Error::Invalid { .. })));
    }
    let types = format!(
        "cpu, cuda, {}{}npu",
        if cfg!(feature = "emulator") { "emulator, " } else { "" },
        if cfg!(feature = "hip") { "hip, " } else { "" }
    );
    assert_eq!(Device::types().join(", "), types);
    assert!(Device::open("xpu:0").unwrap_err().to_string().contains(&types));
    assert!(matches!(Device::open("npu:2"), Err(Error::DeviceUnavailable { .. })));
    let device = Device::open("npu:1").unwrap();
    assert_eq!((device.to_string(), &device), ("npu:1".into(), &" Npu:1".parse().unwrap()));
    assert_ne!(device, Device::open("npu").unwrap());

    let _guard = Stream::new(&device).unwrap().enter();
    for side in [1000, 2048] {
        let (start, end) = (Event::timed(), Event::timed());
        let [mut x, mut product] = [(); 2].map(|()| Buffer::zeros(side * side).unwrap());
        start.record().unwrap();
        Generator::new(3).normal(&mut x, 0.0f32, 1.0).unwrap();
        // A thin product, since the toy's is the schoolbook's.
        let (thin, shape) =
            (x.view(..side * 4).unwrap(), MatMulShape { rows: side, inner: 4, columns: side });
        ops::matmul(&mut product, &thin, &thin, shape).unwrap();
        let mean = ops::mean(&product).unwrap();
        end.record().unwrap();
        assert!(start.await_elapsed_ms(&end).await.unwrap() > 0.0);
        assert!(mean.await.unwrap().abs() < 0.1);
    }
}

#[tokio::test]
async fn a_graph_that_is_refused_half_way_heals_no_buffer() -> Result<()> {
    let device = Device::from_backend("calling", calling::Calling)?;
    let (writer, stream) = (Stream::new(&device)?, Stream::new(&device)?);
    let _guard = stream.enter();
    let (mut first, mut second, mut failed) =
        (Buffer::full(1, 1i32)?, Buffer::full(1, 1i32)?, Buffer::full(1, 1i32)?);
    let graph = stream.capture(|| {
        first.fill(2)?;
        // The device has no integer arithmetic.
        ops::scale(&mut second, &first, 2)?;
        failed.fill(2).map(drop)
    })?;
    let source = cpu_stream(6);
    fault(&source)?;
    writer.wait_stream(&source)?;
    writer.in_scope(|| failed.fill(3))?;

    assert!(matches!(graph.launch(), Err(Error::Unsupported { .. })));
    assert_eq!(first.to_vec().await?, [2]);
    assert_fault(failed.to_vec().await, "injected");
    Ok(())
}
