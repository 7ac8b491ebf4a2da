//! One call of another library over several streams, with the stand-in's NCCL.

use cudarc::nccl::result::NcclError;
use cudarc::nccl::{self, Comm, ReduceOp};
use gpu_futures::cuda::{self, CompletedExt, ForeignCall};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Completion, Device, Error, Result, Stream};

use crate::stand_in;
use crate::support::{gpu, poll_once, streams};

struct Rank {
    communicator: Comm,
    stream: Stream,
    values: Buffer<f32>,
}

fn connect() -> Vec<Rank> {
    let streams = [gpu(), Device::open("cuda:1").unwrap()].map(|gpu| Stream::new(&gpu).unwrap());
    // SAFETY: no `CudaSlice` is used on these streams.
    let shared = streams.iter().map(|stream| unsafe { cuda::cudarc_stream(stream) }.unwrap());
    let rank = |(communicator, stream): (Comm, Stream)| {
        let values = stream.in_scope(|| Buffer::full(4, 1.0)).unwrap();
        Rank { communicator, stream, values }
    };
    Comm::from_devices(shared.collect()).unwrap().into_iter().zip(streams).map(rank).collect()
}

/// `outcome` is what the call returns once it has queued the group.
fn all_reduce(ranks: &mut [Rank], outcome: Result<(), &str>) -> Result<Completion> {
    let (mut calls, mut members) = (Vec::new(), Vec::new());
    for Rank { communicator, stream, values } in ranks.iter_mut().rev() {
        let mut call = ForeignCall::new(stream)?;
        // SAFETY: the slice is used only by the group.
        members.push((communicator, unsafe { call.writes(values) }?));
        calls.push(call);
    }
    let mut group = |streams: &[&_]| {
        nccl::group_start()?;
        for ((communicator, values), stream) in members.iter_mut().zip(streams) {
            assert_eq!(&communicator.stream(), *stream);
            communicator.all_reduce_in_place(values, &ReduceOp::Sum)?;
        }
        nccl::group_end()
    };
    let call = |streams: &[&_]| group(streams).map_err(|_: NcclError| "NCCL").and(outcome);
    // SAFETY: each communicator queues on its rank's stream, and touches only what was declared.
    unsafe { ForeignCall::queue_group(calls, call) }
}

#[test]
fn a_group_follows_each_rank_s_writes_and_is_followed_by_its_reads() {
    stand_in::run_each(&[Ok(()), Err("too late")], async |outcome| {
        let mut ranks = connect();
        let mut copy = Buffer::zeros(4).unwrap();
        let gate = Gate::hold(&ranks[1].values.device().default_stream()).unwrap();
        ranks[1].values.fill(2.0).unwrap();
        match all_reduce(&mut ranks, outcome) {
            Ok(mut group) => assert!(outcome.is_ok() && poll_once(&mut group).is_pending()),
            Err(error) => assert!(error.to_string().contains(outcome.unwrap_err()), "{error}"),
        }
        assert_eq!(copy.copy_from(&ranks[0].values).unwrap().query(), Ok(false));
        gate.open();
        assert_eq!(copy.to_vec().await.unwrap(), [3.0; 4]);
        assert_eq!(ranks[1].values.to_vec().await.unwrap(), [3.0; 4]);
    });
}

#[test]
fn a_collective_without_its_peer_waits_until_its_owner_fails_it() {
    stand_in::run(async {
        let mut ranks = connect();
        let mut stuck = all_reduce(&mut ranks[..1], Ok(())).unwrap();
        let pause = std::time::Duration::from_millis(20);
        assert!(tokio::time::timeout(pause, &mut stuck).await.is_err());
        assert_eq!(Buffer::full(1, 5u8).unwrap().to_vec().await.unwrap(), [5]);
        let mut copy = Buffer::zeros(4).unwrap();
        let copied = copy.copy_from(&ranks[0].values).unwrap();

        let Rank { communicator, stream, values } = ranks.swap_remove(0);
        stream.fail_pending("the peer has died");
        drop((communicator, ranks));
        let [a, b] = streams();
        let reads = [a.scope(values.to_vec()).await, b.scope(copy.to_vec()).await];
        for result in reads.map(|it| it.map(drop)).into_iter().chain([stuck.await, copied.await]) {
            assert!(result.unwrap_err().to_string().contains("the peer has died"));
        }
    });
}

#[test]
fn groups_that_name_their_streams_in_any_order_do_not_deadlock() {
    stand_in::run(async {
        let [a, b] = streams();
        let group = |streams: &[&Stream]| {
            let calls = streams.iter().map(|stream| ForeignCall::new(stream).unwrap());
            // SAFETY: the call queues nothing.
            unsafe { ForeignCall::queue_group(calls, |_| Ok::<_, ()>(())) }
        };
        std::thread::scope(|scope| {
            for order in [[&a, &b, &a], [&b, &a, &b]] {
                scope.spawn(move || (0..300).for_each(|_| drop(group(&order).unwrap())));
            }
        });
        group(&[&a, &b]).unwrap().await.unwrap();
        assert!(matches!(group(&[]), Err(Error::Invalid { .. })));
    });
}

#[test]
fn polls_leave_the_driver_alone_while_a_group_may_be_connecting() {
    stand_in::run(async {
        let [waited, grouped] = streams();
        let mut buffer = waited.in_scope(|| Buffer::<u8>::zeros(1)).unwrap();
        let _gate = Gate::hold(&waited).unwrap();
        let mut pending = waited.in_scope(|| buffer.fill(1)).unwrap();
        let connect = |_: &[&_]| {
            let poll = move || poll_once(&mut pending).is_pending();
            let poller = std::thread::Builder::new().name("poller".to_owned()).spawn(poll);
            poller.unwrap().join().map(|is_pending| assert!(is_pending))
        };
        // SAFETY: the call queues nothing.
        unsafe { ForeignCall::queue_group([ForeignCall::new(&grouped).unwrap()], connect) }
            .unwrap();
        assert_eq!(stand_in::calls_on("poller"), [""; 0]);
    });
}

#[test]
fn a_wait_for_cudarc_s_own_stream_fails_with_its_collective() {
    stand_in::run(async {
        let contexts = [0, 1].map(|ordinal| cudarc::driver::CudaContext::new(ordinal).unwrap());
        let streams = Vec::from_iter(contexts.iter().map(|context| context.new_stream().unwrap()));
        stand_in::remove_peer_access();
        // Opening a GPU waits for its work.
        gpu();
        let communicators = Comm::from_devices(streams.clone()).unwrap();
        let mut values = streams[0].alloc_zeros::<f32>(4).unwrap();
        communicators[0].all_reduce_in_place(&mut values, &ReduceOp::Sum).unwrap();
        let adopted = cuda::adopt_stream(&streams[0]);
        let mut stuck = streams[0].completed();
        assert!(poll_once(&mut stuck).is_pending());

        adopted.unwrap().fail_pending("the peer has died");
        drop(communicators);
        assert!(stuck.await.unwrap_err().to_string().contains("the peer has died"));
    });
}
