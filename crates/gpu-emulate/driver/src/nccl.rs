//! As much of NCCL as an all-reduce of `f32` within one process needs.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_char;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use crate::code::{Code, Result, require};
use crate::export::CALL;
use crate::memory::heap::Kind;
use crate::report::{misuse, unsupported};
use crate::stream::op::{Op, footprint};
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

thread_local!(static GROUP: RefCell<ManuallyDrop<Option<Vec<AllReduce>>>> = RefCell::default());

/// Replaces the calls of the thread's open group. `None` means that no group is open.
fn replace_group(calls: Option<Vec<AllReduce>>) -> Option<Vec<AllReduce>> {
    GROUP.with_borrow_mut(|group| std::mem::replace(&mut **group, calls))
}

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
        // Before 2.23 the peers write straight into this rank's buffer. NCCL enables access to the
        // context by itself, but not to a pool.
        if let Some(Kind::Pooled { device, pool }) = self.heap.kind(to)
            && self.machine.has_peers
            && !devices
                .iter()
                .all(|&peer| peer == device || self.peers.pools.contains(&(peer, pool)))
        {
            let what = format!("a peer has no access to the memory pool of device {device}");
            return Err(misuse(what, CUDA_ERROR));
        }
        let give = move || {
            let input = unsafe { std::slice::from_raw_parts(from as *const f32, len) };
            given.lock().unwrap().entry(number).or_default().push(input.to_vec());
        };
        let has_ended =
            move || is_aborted.load(Acquire) || awaited.lock().unwrap()[&number].len() == ranks;
        // After an abort the kernel ends without an error, and its result is wrong.
        let sum = move || {
            let inputs = &summed.lock().unwrap()[&number];
            let output = unsafe { std::slice::from_raw_parts_mut(to as *mut f32, len) };
            output.iter_mut().zip(0..).for_each(|(out, at)| {
                *out = inputs.iter().map(|input| input[at]).sum();
            });
        };
        let give = Op::access(footprint(Some(from..from + 4 * len), None), give);
        let sum = Op::access(footprint(None, Some(to..to + 4 * len)), sum);
        let ops = [give, Op::Until(Arc::new(has_ended)), sum];
        self.launch(stream, &ops).or(Err(CUDA_ERROR))
    }
}

export! {
    fn ncclCommInitAll(world, out: *mut Handle, count: i32, devices: *const i32) {
        let (ranks, inputs) = (count as usize, Arc::default());
        for rank in 0..ranks {
            let context = world.retain_primary(*devices.add(rank)).or(Err(CUDA_ERROR))?;
            world.stall_everyone(context).or(Err(CUDA_ERROR))?;
            let (is_aborted, inputs) = (Arc::default(), Arc::clone(&inputs));
            let (devices, sizes) = (std::slice::from_raw_parts(devices, ranks).to_vec(), BTreeSet::new());
            let communicator = Communicator { context, devices, sizes, count: 0, is_aborted, inputs };
            *out.add(rank) = world.communicators.add(communicator);
        }
    }

    fn ncclCommAbort | ncclCommDestroy(world, handle: Handle) {
        let communicator = world.communicators.remove(handle)?;
        communicator.is_aborted.store(CALL.get() == "ncclCommAbort", Release);
        // Both functions free device memory, which stalls.
        world.stall_everyone(communicator.context).or(Err(CUDA_ERROR))?;
    }

    fn ncclGroupStart(_) {
        require(replace_group(Some(Vec::new())).is_none(), INVALID_USAGE)?;
    }

    fn ncclGroupEnd(world) {
        replace_group(None).ok_or(INVALID_USAGE)?.into_iter().try_for_each(|call| world.all_reduce(call))?;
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
        require(fits, INVALID_ARGUMENT)?;
        if (element, op) != (FLOAT32, SUM) {
            unsupported("anything but a sum of `float`");
            return Err(INVALID_ARGUMENT);
        }
        let call = AllReduce { from, to, len, communicator, stream };
        match replace_group(None) {
            Some(group) => _ = replace_group(Some(group.into_iter().chain([call]).collect())),
            None => world.all_reduce(call)?,
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    let text = match code {
        0 => c"no error",
        CUDA_ERROR => c"a CUDA call failed",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        _ => c"internal error",
    };
    text.as_ptr()
}

/// NCCL's own text would repeat what has been reported already.
#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    c"".as_ptr()
}
