//! Loading and launching kernels, and refusing to.

use gpu_futures::{Buffer, ByValue, Device, Error, Kernel, LaunchConfig, f16};

use crate::support::{Rig, cpu_stream};

#[tokio::test]
async fn a_launch_has_a_shape_shared_memory_and_values_of_any_kind() {
    let rig = Rig::new().await;
    let source = "#include \"pair.h\"\r\n\
        extern \"C\" __global__ void mix(Pair pair, unsigned short half, bool flag, double* out) {\r\n\
          extern __shared__ double scratch[];\r\n\
          unsigned i = threadIdx.y * 4 + threadIdx.x;\r\n\
          scratch[i] = pair.a * i + pair.b + half + flag + BIAS;\r\n\
          __syncthreads();\r\n\
          out[blockIdx.z * 8 + i] = scratch[7 - i];\r\n\
        }\r\n";
    let kernel = Kernel::builder(" mix ")
        .cuda(format!("\u{feff}{source}"))
        .header("pair.h", "struct Pair { float a, b; };")
        .option("-DBIAS=1000")
        .cpu(|ByValue([a, b]): ByValue<[f32; 2]>, half: f16, flag: bool, out: &mut [f64]| {
            for (i, out) in out.iter_mut().enumerate() {
                let rest = f32::from(half.to_bits()) + f32::from(flag) + 1000.0;
                *out = f64::from(a * (7 - i % 8) as f32 + b + rest);
            }
        })
        .load(&rig.device)
        .await
        .unwrap();
    let mut out = Buffer::<f64>::zeros(16).unwrap();
    let config = LaunchConfig::new([1, 1, 2], [4, 2, 1]).shared_bytes(64);
    // SAFETY: 16 threads write an element each, through 8 shared ones for each block.
    unsafe {
        kernel.launch(config, (ByValue([2.0f32, 10.0]), f16::from_bits(100), true, &mut out))
    }
    .unwrap();
    drop(kernel);
    let block = [1125.0, 1123.0, 1121.0, 1119.0, 1117.0, 1115.0, 1113.0, 1111.0];
    assert_eq!(out.to_vec().await.unwrap(), [block, block].concat());
}

#[tokio::test]
async fn views_are_arguments() {
    let rig = Rig::new().await;
    let add = rig.add_kernel().await;
    let (input, mut out) =
        (Buffer::from_slice(&[1, 2, 3, 4]).await.unwrap(), Buffer::<i32>::zeros(5).unwrap());
    let args = (input.view(1..3).unwrap(), out.view_mut(3..).unwrap(), 10, 2u32);
    // SAFETY: both views have two elements.
    unsafe { add.launch(LaunchConfig::for_len(2), args) }.unwrap();
    assert_eq!(out.to_vec().await.unwrap(), [0, 0, 0, 12, 13]);
}

#[tokio::test]
async fn bad_launches_are_refused_and_change_nothing() {
    let rig = Rig::new().await;
    let add = rig.add_kernel().await;
    let (input, mut out) = (Buffer::full(4, 1).unwrap(), Buffer::full(4, 9).unwrap());
    let (floats, good) = (Buffer::full(4, 1.0f32).unwrap(), LaunchConfig::for_len(4));
    let elsewhere = cpu_stream(5).in_scope(|| Buffer::full(4, 1)).unwrap();
    macro_rules! refused {
        ($config:expr, $args:expr, $error:pat, $text:expr) => {
            // SAFETY: the launch is refused.
            let error = unsafe { add.launch($config, $args) }.unwrap_err();
            assert!(matches!(error, $error) && error.to_string().contains($text), "{error}");
        };
    }
    refused!(
        good,
        (&input, &mut out, 1),
        Error::Arguments { .. },
        "takes 4 arguments, but was given 3"
    );
    refused!(
        good,
        (&input, &mut out, 1i64, 4u32),
        Error::Arguments { .. },
        "argument 3 is i64, but must be i32"
    );
    refused!(good, (&floats, &mut out, 1, 4u32), Error::Arguments { .. }, "argument 1 is &[f32]");
    refused!(good, (&input, &out, 1, 4u32), Error::Arguments { .. }, "must be &mut [i32]");
    refused!(good, (&elsewhere, &mut out, 1, 4u32), Error::DeviceMismatch { .. }, "is on cpu:5");
    let shapes = [
        (LaunchConfig::new([0, 1, 1], [1; 3]), "grid"),
        (LaunchConfig::new([1, 65_536, 1], [1; 3]), "grid"),
        (LaunchConfig::for_len(usize::MAX), "grid"),
        (LaunchConfig::new([1; 3], [1, 1, 65]), "block"),
        (LaunchConfig::new([1; 3], [64, 64, 1]), "4096 threads"),
        (good.shared_bytes(1 << 20), "shared memory"),
    ];
    for (config, text) in shapes {
        refused!(config, (&input, &mut out, 1, 4u32), Error::LaunchShape { .. }, text);
    }
    assert_eq!(out.to_vec().await.unwrap(), [9; 4]);
    // SAFETY: both buffers have four elements.
    unsafe { add.launch(good, (&input, &mut out, 1, 4u32)) }.unwrap();
    assert_eq!(out.to_vec().await.unwrap(), [2; 4]);
}

#[tokio::test]
async fn a_kernel_needs_a_body_for_its_device() {
    let error =
        Kernel::builder("k").cuda("").load(&Device::open("cpu").unwrap()).await.unwrap_err();
    assert!(
        matches!(error, Error::NoBody { .. }) && error.to_string().contains("`cpu` body"),
        "{error}"
    );
}

/// Those before CUDA 12.4 do not.
fn driver_tells_parameters() -> bool {
    // SAFETY: the driver is loaded already.
    let driver = unsafe { libloading::Library::new("libcuda.so.1") }.unwrap();
    // SAFETY: the function is not called.
    unsafe { driver.get::<unsafe extern "C" fn()>("cuFuncGetParamInfo") }.is_ok()
}

#[tokio::test]
async fn bad_source_is_explained() {
    let rig = Rig::new().await;
    if rig.skips_without_gpu() {
        return;
    }
    let load = async |builder: gpu_futures::KernelBuilder| builder.load(&rig.device).await;
    let k = || Kernel::builder("k");
    assert!(matches!(load(k().cpu(|| ())).await, Err(Error::NoBody { .. })));
    let error =
        load(k().cuda(r#"extern "C" __global__ void k() { no_such_name; }"#)).await.unwrap_err();
    assert!(
        matches!(&error, Error::Compile { log, .. } if log.contains("no_such_name")),
        "{error}"
    );
    assert!(matches!(load(k().cuda("\0")).await, Err(Error::Compile { .. })));
    let error = load(k().cuda(r#"extern "C" __global__ void other() {}"#)).await.unwrap_err();
    assert!(
        matches!(error, Error::EntryNotFound { .. }) && error.to_string().contains("extern \"C\"")
    );
}

#[tokio::test]
async fn bad_ptx_and_cubins_are_explained() {
    let rig = Rig::new().await;
    if rig.skips_without_nvidia() {
        return;
    }
    let load = async |builder: gpu_futures::KernelBuilder| builder.load(&rig.device).await;
    let k = || Kernel::builder("k");
    assert!(load(k().ptx("not PTX")).await.is_err());
    let fat_binary = [0x50, 0xED, 0x55, 0xBA, 1, 0, 16, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for cut_short in [&b"\x7fELF\x02\x01\x01"[..], &fat_binary, &fat_binary[..5]] {
        assert!(matches!(
            load(k().cubin(cut_short)).await,
            Err(Error::Invalid { what: "cubin", .. })
        ));
    }

    let ptx = ".version 7.0\r\n.target sm_60\r\n.address_size 64\r\n.visible .entry k(.param .u32 n) { ret; }\r\n";
    let kernel = load(k().ptx(ptx)).await.unwrap();
    // SAFETY: if it is not refused, the driver reads the first four bytes, and the kernel none.
    match unsafe { kernel.launch(LaunchConfig::for_len(1), (1u64,)) } {
        Err(error) => assert!(error.to_string().contains("takes 8 bytes, but must take 4")),
        Ok(_) => assert!(!driver_tells_parameters()),
    }
    // SAFETY: the kernel does nothing.
    unsafe { kernel.launch(LaunchConfig::for_len(1), (1u32,)) }.unwrap().await.unwrap();
}
