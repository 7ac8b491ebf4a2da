//! As much of NCCL as an all-reduce of `f32` within one process needs.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use crate::code::{Code, Result, require};
use crate::control::violation;
use crate::worker::Op;
use crate::world::{Handle, Locked};

const CUDA_ERROR: Code = 1;
const INVALID_ARGUMENT: Code = 4;
const INVALID_USAGE: Code = 5;
const FLOAT32: u32 = 7;
const SUM: u32 = 0;

pub struct Communicator {
    context: Handle,
    devices: Vec<i32>,
    /// The lengths of the collectives that this rank has queued.
    sizes: BTreeSet<usize>,
    /// How many collectives this rank has queued.
    count: usize,
    is_aborted: Arc<AtomicBool>,
    /// For each collective, the inputs of the ranks that have reached it.
    inputs: Arc<Mutex<BTreeMap<usize, Vec<Vec<f32>>>>>,
}

struct AllReduce {
    from: usize,
    to: usize,
    len: usize,
    communicator: Handle,
    stream: Handle,
}

thread_local!(static GROUP: RefCell<Option<Vec<AllReduce>>> = RefCell::default());

impl Locked {
    fn all_reduce(&mut self, call: AllReduce) -> Result {
        let AllReduce { from, to, len, communicator, stream } = call;
        let (_, context) = self.resolve(stream).or(Err(CUDA_ERROR))?;
        let own = self.communicators.get(communicator)?;
        require(own.context == context, INVALID_USAGE)?;
        let (number, ranks, is_aborted) =
            (own.count, own.devices.len(), Arc::clone(&own.is_aborted));
        let [given, awaited, summed] = [(); 3].map(|()| Arc::clone(&own.inputs));
        own.count += 1;
        let (devices, is_new_size) = (own.devices.clone(), own.sizes.insert(len));
        if is_new_size {
            // From 2.22 on, NCCL connects for each algorithm at its first use, and the size picks one.
            self.note_stall();
        }
        // Before 2.23 the peers write straight into this rank's buffer, which is in its device's pool.
        let (owner, machine) = (self.contexts.get(context)?.device, self.machine);
        let is_reached = |&peer: &i32| self.peers.reaches(peer, owner, true);
        if machine.has_peers && machine.has_pools && !devices.iter().all(is_reached) {
            violation(format!("a peer has no access to the memory pool of device {owner}"));
        }
        let give = move || {
            let input = unsafe { std::slice::from_raw_parts(from as *const f32, len) };
            given.lock().unwrap().entry(number).or_default().push(input.to_vec());
            Ok(())
        };
        let has_ended =
            move |()| is_aborted.load(Acquire) || awaited.lock().unwrap()[&number].len() == ranks;
        // After an abort the kernel ends without an error, and its result is wrong.
        let sum = move || {
            let inputs = &summed.lock().unwrap()[&number];
            let output = unsafe { std::slice::from_raw_parts_mut(to as *mut f32, len) };
            output.iter_mut().zip(0..).for_each(|(out, at)| {
                *out = inputs.iter().map(|input| input[at]).sum();
            });
            Ok(())
        };
        let ops = [Op::run(&[from], give), Op::Until(Arc::new(has_ended)), Op::run(&[to], sum)];
        self.launch(stream, &ops).or(Err(CUDA_ERROR))
    }
}

export! {
    fn ncclCommInitAll(world, out: *mut Handle, count: i32, devices: *const i32) {
        let (ranks, inputs) = (count as usize, Arc::default());
        for rank in 0..ranks {
            let context = world.primary_context(*devices.add(rank)).or(Err(CUDA_ERROR))?;
            world.stall_everyone(context).or(Err(CUDA_ERROR))?;
            let (is_aborted, inputs) = (Arc::default(), Arc::clone(&inputs));
            let (devices, sizes) = (std::slice::from_raw_parts(devices, ranks).to_vec(), BTreeSet::new());
            let communicator = Communicator { context, devices, sizes, count: 0, is_aborted, inputs };
            *out.add(rank) = world.communicators.add(communicator);
        }
    }

    fn ncclCommAbort(world, handle: Handle) {
        let communicator = world.communicators.remove(handle)?;
        communicator.is_aborted.store(true, Release);
        // It frees device memory.
        world.stall_everyone(communicator.context).or(Err(CUDA_ERROR))?;
    }

    fn ncclGroupStart(_) {
        require(GROUP.replace(Some(Vec::new())).is_none(), INVALID_USAGE)?;
    }

    fn ncclGroupEnd(world) {
        GROUP.take().ok_or(INVALID_USAGE)?.into_iter().try_for_each(|call| world.all_reduce(call))?;
    }

    fn ncclAllReduce(
        world,
        from: usize,
        to: usize,
        len: usize,
        element: u32,
        op: u32,
        communicator: Handle,
        stream: Handle,
    ) {
        let fits = [from, to].iter().all(|&address| world.heap.holds(address, 4 * len));
        require(fits && (element, op) == (FLOAT32, SUM), INVALID_ARGUMENT)?;
        let call = AllReduce { from, to, len, communicator, stream };
        match GROUP.take() {
            Some(group) => GROUP.set(Some(group.into_iter().chain([call]).collect())),
            None => world.all_reduce(call)?,
        }
    }
}
