//! Copies between two GPUs.

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, Stream};

use crate::stand_in::{self, Libraries};
use crate::support::gpu;

fn both() -> [Stream; 2] {
    [gpu(), Device::open("cuda:1").unwrap()].map(|gpu| gpu.default_stream())
}

/// Copies one way and back behind a held source, and says whether the host was left out.
async fn is_direct() -> bool {
    let [first, second] = both();
    let mut here = first.in_scope(|| Buffer::zeros(9)).unwrap();
    let mut there = second.in_scope(|| Buffer::zeros(9)).unwrap();
    // The first copy each way may pin memory, which would wait for the gate.
    there.copy_from(&here).and_then(|_| here.copy_from(&there)).unwrap().await.unwrap();
    let downloads = stand_in::calls("cuMemcpyDtoHAsync_v2");
    let gate = Gate::hold(&first).unwrap();
    here.fill(1u8).unwrap();
    assert_eq!(there.copy_from(&here).unwrap().query(), Ok(false));
    here.fill(2).unwrap();
    here.view_mut(1..).unwrap().copy_from(&there.view(1..).unwrap()).unwrap();
    let is_direct = stand_in::calls("cuMemcpyDtoHAsync_v2") == downloads;
    gate.open();
    assert_eq!(here.to_vec().await.unwrap(), [2, 1, 1, 1, 1, 1, 1, 1, 1]);
    is_direct
}

#[test]
fn peers_copy_directly_with_pools_or_without() {
    stand_in::run_each(&[true, false], async |has_pools| {
        if !has_pools {
            stand_in::remove_memory_pools();
        }
        assert!(is_direct().await);
        assert_eq!(stand_in::calls("cuCtxEnablePeerAccess"), 2);
    });
}

#[test]
fn other_gpus_copy_through_the_host() {
    let cases: [(_, fn()); 5] = [
        (Libraries::All, stand_in::remove_peer_access),
        (Libraries::Lacking(&["cuCtxEnablePeerAccess"]), || ()),
        (Libraries::All, || stand_in::fail("cuCtxEnablePeerAccess", 1, 711)),
        (Libraries::All, || stand_in::fail("cuMemPoolSetAccess", 1, 1)),
        (Libraries::All, || stand_in::fail("cuMemcpyDtoD", 1, 1)),
    ];
    stand_in::run_each_with(&cases, async |spoil| {
        spoil();
        assert!(!is_direct().await);
    });
}

#[test]
fn peers_that_corrupt_a_test_pattern_copy_through_the_host() {
    stand_in::run(async {
        stand_in::corrupt_peer_copies();
        let [first, second] = both();
        let from = first.in_scope(|| Buffer::full(10_000, 7u8)).unwrap();
        let mut to = second.in_scope(|| Buffer::zeros(10_000)).unwrap();
        to.copy_from(&from).unwrap();
        assert!(to.to_vec().await.unwrap() == [7; 10_000]);
    });
}

#[test]
fn a_program_that_opened_only_the_second_gpu_gets_no_context_on_the_first() {
    stand_in::run(async {
        let second = Device::open("cuda:1").unwrap();
        let buffer = tokio::spawn(async { Buffer::<u8>::zeros(1) }).await.unwrap().unwrap();
        assert_eq!(gpu_futures::set_device(&second).as_ref(), Ok(buffer.device()));
        assert_eq!((buffer.device(), stand_in::live()["context"]), (&second, 1));
    });
}

#[test]
fn ranges_do_not_cross_gpus() {
    stand_in::run(async {
        let [mut to, from] = both().map(|it| it.in_scope(|| Buffer::<u8>::zeros(4)).unwrap());
        assert!(matches!(to.copy_ranges(&from, [(0..1, 0)]), Err(Error::DeviceMismatch { .. })));
    });
}
