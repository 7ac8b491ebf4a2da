//! The kinds of launch and of argument that a server takes, and those that stay local.

use std::sync::mpsc;

use gpu_futures::backend::Arg;
use gpu_futures::remote::Server;
use gpu_futures::{Buffer, Error, Kernel, LaunchConfig, Module, PlainData, Reads, Result};

use crate::fixtures::{cpu, pair};
use crate::support::assert_fault;

#[tokio::test]
async fn a_server_sees_attributes_null_pointers_and_many_arguments() -> Result<()> {
    macro_rules! body {
        ($($name:ident)*) => {
            |bias: Option<&[i32]>, out: &mut [i32], $($name: i32),*| {
                out[0] += bias.map_or(0, |bias| bias[0]) $(+ $name)*;
            }
        };
    }
    let served = Kernel::builder("sum").cpu(body!(a b c d e f g h i j k l m n o p));
    let (served, (sender, seen)) = (served.load(&cpu()).await?, mpsc::channel());
    let check = move |config, args: &[Arg]| {
        sender.send((config, matches!(args[0], Arg::Null))).map_err(|error| error.to_string())
    };
    // SAFETY: a CPU body has no safety requirements.
    let (_server, device) = pair(unsafe { Server::builder(&cpu()).kernel(&served, check) }).await;
    let _guard = device.default_stream().enter();
    let sum = Kernel::builder("sum").load(&device).await?;
    let (bias, mut out) = (Buffer::full(1, 1000)?, Buffer::<i32>::zeros(1)?);
    let launch = |config, bias: Option<&Buffer<i32>>, out: &mut Buffer<i32>| {
        let args = (bias, out, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 10);
        // SAFETY: the server checks the launch.
        unsafe { sum.launch(config, args) }
    };

    let plain = LaunchConfig::new([4, 3, 1], [32, 1, 1]).shared_bytes(8);
    let clustered = plain.cluster([2, 3, 1]);
    for config in [plain, plain.cooperative(), clustered, clustered.cooperative()] {
        launch(config, None, &mut out)?.await?;
        assert_eq!(seen.try_recv(), Ok((config, true)));
    }
    launch(plain, Some(&bias), &mut out)?.await?;
    assert_eq!(seen.try_recv(), Ok((plain, false)));
    assert_eq!(out.to_vec().await?, [1125]);

    assert!(matches!(
        launch(plain.cluster([3, 1, 1]), None, &mut out),
        Err(Error::LaunchShape { .. })
    ));
    let too_large = launch(LaunchConfig::for_len(1 << 30).cooperative(), None, &mut out)?;
    assert_fault(too_large.await, "can run at once");
    device.default_stream().clear_fault()?;
    for result in [
        launch(plain.programmatic(), None, &mut out).map(drop),
        // SAFETY: the launch is refused.
        unsafe { sum.launch(plain, (Reads([&bias]),)) }.map(drop),
        sum.occupancy(plain).map(drop),
        sum.attributes().map(drop),
    ] {
        assert!(matches!(result, Err(Error::Unsupported { .. })), "{result:?}");
    }
    assert!(seen.try_recv().is_err());
    Ok(())
}

#[tokio::test]
async fn a_module_s_kernels_are_served_and_its_variables_stay_on_the_server() -> Result<()> {
    let builder = Module::builder().cpu_variable("total", &[40]);
    let builder =
        builder.cpu_using("ns::add", &["total"], |n: i32, total: &mut [i32]| total[0] += n);
    let served = builder.load(&cpu()).await?;
    // SAFETY: a CPU body has no safety requirements.
    let server =
        unsafe { Server::builder(&cpu()).kernel(&served.kernel("ns::add")?, |_, _| Ok(())) };
    let (_server, device) = pair(server).await;

    let module = builder.load(&device).await?;
    // SAFETY: the server checks the launch.
    unsafe { module.kernel("ns::add")?.launch(LaunchConfig::for_len(1), (2,)) }?.await?;
    assert_eq!(served.variable::<i32>("total")?.to_vec().await?, [42]);
    let refusals =
        [module.variable::<i32>("total").unwrap_err(), module.kernel("sub").unwrap_err()];
    for (error, words) in refusals.iter().zip(["module variables", "sub"]) {
        assert!(matches!(error, Error::Unsupported { what } if what.contains(words)), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn a_server_tells_structures_from_bytes() -> Result<()> {
    #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Pair(u32, u32);
    impl PlainData for Pair {}

    let swap = |pairs: &mut [Pair]| pairs.iter_mut().for_each(|it| *it = Pair(it.1, it.0));
    let served = Kernel::builder("swap").cpu(swap).load(&cpu()).await?;
    let check = |_, args: &[Arg]| match args {
        [Arg::Write(pairs)] if pairs.len == 3 => Ok(()),
        _ => Err("it takes three elements".to_owned()),
    };
    // SAFETY: a CPU body has no safety requirements.
    let (_server, device) = pair(unsafe { Server::builder(&cpu()).kernel(&served, check) }).await;
    let _guard = device.default_stream().enter();
    // This kernel has no body, so only the server can check its arguments.
    let kernel = Kernel::builder("swap").load(&device).await?;

    let mut pairs = Buffer::full(3, Pair(1, 2))?;
    // SAFETY: the server checks the launch.
    unsafe { kernel.launch(LaunchConfig::for_len(1), (&mut pairs,)) }?;
    assert_eq!(pairs.to_vec().await?, [Pair(2, 1); 3]);
    // SAFETY: as above.
    let of_bytes =
        unsafe { kernel.launch(LaunchConfig::for_len(1), (&mut Buffer::<u8>::zeros(24)?,)) }?;
    assert_fault(
        of_bytes.await,
        "is &mut [u8], but must be &mut [structure of 8 bytes aligned to 4]",
    );
    Ok(())
}
