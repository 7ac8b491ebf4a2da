//! Users' kernels, on a device that has a target or supplies their source.

use super::{assert_contents, assert_same, checks, two_streams};
use crate::{Buffer, Device, Error, Kernel, LaunchConfig, PinnedBuffer, Result, Target};

checks! {
    optional: [kernels_read_and_write_their_arguments, a_panicking_kernel_faults_only_its_stream],
}

const OFFSET: &str = r#"
extern "C" __global__ void offset(const int* from, int* to, int amount, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) to[i] = from[i] + amount;
}"#;

async fn kernels_read_and_write_their_arguments(device: &Device) -> Result<()> {
    const LEN: usize = 1000;
    let toolchain = device.toolchain();
    let builder =
        match toolchain.as_ref().and_then(|it| Some((it.language(), it.conformance_source()?))) {
            Some((language, source)) => Kernel::builder("offset").source(language, source),
            None => device.target().map(|_| Kernel::builder("offset").cuda(OFFSET))?,
        };
    let body = |from: &[i32], to: &mut [i32], amount: i32, _: u32| {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = from + amount);
    };
    let kernel = builder.cpu(body).load(device).await?;
    let from = Buffer::from_vec(Vec::from_iter(0..LEN as i32)).await?;
    let mut between = Buffer::<i32>::zeros(LEN)?;
    let mut to = PinnedBuffer::<i32>::zeros(LEN).await?;
    let config = LaunchConfig::for_len(LEN);
    // SAFETY: the kernel stays within the first `LEN` elements of both buffers.
    unsafe { kernel.launch(config, (&from, &mut between, 100, LEN as u32)) }?;
    // SAFETY: as above.
    unsafe { kernel.launch(config, (&between, &mut to, 20, LEN as u32)) }?;
    drop(kernel);
    assert_same(&to.read().await?, &Vec::from_iter(120..120 + LEN as i32));
    Ok(())
}

async fn a_panicking_kernel_faults_only_its_stream(device: &Device) -> Result<()> {
    if device.target()? != Target::Host {
        return Err(Error::unsupported("kernels that are closures"));
    }
    let body = |_: &mut [u8]| std::panic::resume_unwind(Box::new("on purpose"));
    let kernel = Kernel::builder("panics").cpu(body).load(device).await?;
    let (faulted, waiting) = two_streams(device)?;
    let mut buffer = Buffer::<u8>::zeros(1)?;
    // SAFETY: a CPU body has no safety requirements.
    faulted.in_scope(|| unsafe { kernel.launch(LaunchConfig::for_len(1), (&mut buffer,)) })?;
    waiting.wait_stream(&faulted)?;
    for stream in [faulted, waiting] {
        assert!(matches!(stream.completed().await, Err(Error::Fault { .. })));
        // A dropped stream stays part of its device for a moment, so its fault would fail the first
        // check of another run.
        let _ = stream.clear_fault();
    }
    drop(buffer);
    assert_contents(&Buffer::full(1, 9u8)?, &[9]).await
}
