//! Spare memory makes way for whatever the crate asks of the driver.

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Device, Error, Kernel, LaunchConfig, Module, PinnedBuffer, Result, Stream,
};

use crate::stand_in;
use crate::support::*;
use crate::workload::workload;

const MIB: usize = 1 << 20;
const OUT_OF_MEMORY: u32 = 2;

async fn pinned(device: &Device, mebibytes: usize) -> Result<PinnedBuffer<u8>> {
    device.default_stream().scope(PinnedBuffer::zeros(mebibytes * MIB)).await
}

#[test]
fn pinned_memory_is_given_up_to_the_system_s_cap() {
    stand_in::run(async {
        stand_in::set_memory(50 * MIB);
        let (first, second) = (gpu(), Device::open("cuda:1").unwrap());
        // The second request would be rounded up past the cap, and the later ones need the spare blocks.
        for (device, mebibytes) in [(&first, 17), (&first, 33), (&first, 48), (&second, 40)] {
            assert_eq!(pinned(device, mebibytes).await.unwrap().len(), mebibytes * MIB);
        }
        let _live = pinned(&first, 30).await.unwrap();
        let error = pinned(&first, 30).await.unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == 30 * MIB));
    });
}

#[test]
fn a_dropped_buffer_makes_way_for_a_workspace() {
    let cases = [(true, true), (true, false), (false, true), (false, false)];
    stand_in::run_each(&cases, async |(is_captured, has_pools)| {
        if !has_pools {
            stand_in::remove_memory_pools();
        }
        stand_in::set_memory(70 * MIB);
        let (from, mut to) = (Buffer::full(4, 3.0f32).unwrap(), Buffer::zeros(4).unwrap());
        // Its fill may still be pending.
        drop(Buffer::<u8>::zeros(60 * MIB).unwrap());
        let shape = MatMulShape { rows: 2, inner: 2, columns: 2 };
        let mut product = || ops::matmul(&mut to, &from, &from, shape).map(drop);
        if is_captured {
            drop(gpu().default_stream().capture(product).unwrap().launch().unwrap())
        } else {
            product().unwrap()
        }
        assert_eq!(to.to_vec().await.unwrap(), [18.0; 4]);
    });
}

#[test]
fn the_workspace_of_a_dropped_stream_makes_way_for_a_buffer() {
    stand_in::run(async {
        stand_in::set_memory(40 * MIB);
        let (from, mut to) = (Buffer::full(1, 3.0f32).unwrap(), Buffer::zeros(1).unwrap());
        let ([stream], shape) = (streams(), MatMulShape { rows: 1, inner: 1, columns: 1 });
        stream.in_scope(|| ops::matmul(&mut to, &from, &from, shape)).unwrap().await.unwrap();
        drop(stream);
        eventually("the workspace is spare", || Buffer::<u8>::zeros(30 * MIB).is_ok()).await;
    });
}

#[test]
fn each_call_that_runs_out_of_memory_is_repeated_without_the_spare_memory() {
    let calls = "cuModuleLoadDataEx cuModuleGetFunction cuLaunchKernel cuMemAllocAsync cuGraphCreate \
        cuGraphInstantiate cuGraphLaunch";
    stand_in::run_each(&Vec::from_iter(calls.split_whitespace()), async |call| {
        drop(Buffer::<u8>::zeros(48 * MIB).unwrap());
        gpu().completed().await.unwrap();
        stand_in::fail(call, 1, OUT_OF_MEMORY);
        workload().await.unwrap();
        assert!(stand_in::failed().is_some());
        assert!(gpu().memory_stats().reserved < 48 * MIB, "{call}");
    });
}

#[test]
fn dropped_kernels_are_unloaded_by_later_loads_once_their_launches_have_ended() {
    const PTX: &str = ".version 8.0\n.target sm_60\n.address_size 64\n.entry idle() { ret; }";
    stand_in::run(async {
        let (builder, device) = (Kernel::builder("idle").ptx(PTX), gpu());
        let before = stand_in::live()["module"];
        for _ in 0..500 {
            let kernel = builder.load(&device).await.unwrap();
            let _gate = Gate::hold(&device.default_stream()).unwrap();
            // SAFETY: the kernel does nothing.
            unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), ()) }.unwrap();
            drop(kernel);
            assert!(stand_in::live()["module"] <= before + 3);
        }
        device.trim().await.unwrap();
        assert_eq!(stand_in::live()["module"], before);
    });
}

#[test]
fn nothing_that_waits_for_the_device_is_freed_behind_the_caller_s_own_gate() {
    stand_in::run(async {
        let (add, dropped) =
            (kernel("add").await, Module::builder().cuda(KERNELS).load(&gpu()).await);
        drop(dropped.unwrap());
        let (mut input, mut out) =
            (PinnedBuffer::<i32>::zeros(1).await.unwrap(), Buffer::zeros(1).unwrap());
        let cpu = Stream::new(&Device::open("cpu").unwrap()).unwrap();
        let ones = cpu.in_scope(|| Buffer::full(1, 1)).unwrap();
        gpu().completed().await.unwrap();
        let gate = Gate::hold(&cpu).unwrap();
        cpu.in_scope(|| input.copy_from(&ones)).unwrap();

        // The launch holds its stream for the copy, and an unload would wait for that stream.
        stand_in::fail("cuLaunchKernel", 1, OUT_OF_MEMORY);
        // SAFETY: both buffers have one element.
        unsafe { add.launch(LaunchConfig::for_len(1), (&input, &mut out, 2, 1u32)) }.unwrap();
        gate.open();
        assert_eq!(out.to_vec().await, Ok(vec![3]));
    });
}
