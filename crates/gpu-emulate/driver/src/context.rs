//! Contexts, their settings and their faults.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;

use crate::code::*;
use crate::device::{HIGHEST_PRIORITY, require_device};
use crate::export::store;
use crate::report::unsupported;
use crate::stream::hardware::{self, HardwareQueue};
use crate::world::{Handle, Locked, PROGRESS, World};

/// The default of each `CUlimit`. The limits are kept, and have no effect.
const LIMITS: [usize; 7] = [1024, 1 << 20, 8 << 20, 2, 2048, 64, 0];

/// A context stays in the table after its end, since the handle of a primary context never changes.
#[derive(Default)]
pub struct Context {
    pub device: i32,
    pub is_active: bool,
    pub null_stream: Handle,
    /// The per-thread default streams, by thread.
    pub thread_streams: BTreeMap<usize, Handle>,
    pub streams_made: usize,
    pub queues: Vec<HardwareQueue>,
    /// How often a stream has been given one of the queues.
    pub turns: usize,
    is_primary: bool,
    retains: usize,
    fault: Option<Code>,
    flags: u32,
    cache_config: u32,
    limits: [usize; 7],
}

thread_local! {
    static STACK: RefCell<ManuallyDrop<Vec<Handle>>> = RefCell::default();
}

/// The context on top of the calling thread's stack, or 0.
fn top() -> Handle {
    STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0))
}

fn push(context: Handle) {
    STACK.with_borrow_mut(|stack| stack.push(context));
}

fn pop() -> Option<Handle> {
    STACK.with_borrow_mut(|stack| stack.pop())
}

impl World {
    /// Returns the thread's context, unless that has faulted or ended.
    pub fn current(&mut self) -> Result<Handle> {
        self.given_or_current(0)
    }

    fn given_or_current(&mut self, given: Handle) -> Result<Handle> {
        let context = if given == 0 { top() } else { given };
        require(context != 0, INVALID_CONTEXT)?;
        self.healthy(context).map(|()| context)
    }

    fn current_mut(&mut self) -> Result<&mut Context> {
        let context = self.current()?;
        self.contexts.get(context)
    }

    pub fn device_of(&mut self, context: Handle) -> Result<i32> {
        Ok(self.contexts.get(context)?.device)
    }

    pub fn healthy(&mut self, context: Handle) -> Result {
        let context = self.contexts.get(context)?;
        require(context.is_active, CONTEXT_IS_DESTROYED)?;
        context.fault.map_or(Ok(()), Err)
    }

    pub fn fault(&mut self, context: Handle, code: Code) {
        // On HIP a fault fails the calls for every device.
        let affected = self
            .contexts
            .0
            .iter_mut()
            .filter(|(handle, _)| **handle == context || self.machine.is_amd);
        affected.for_each(|(_, affected)| _ = affected.fault.get_or_insert(code));
        PROGRESS.notify_all();
    }

    /// Returns a device's primary context, which need not be active.
    fn primary(&mut self, device: i32) -> Result<Handle> {
        require_device(device)?;
        let found = self.contexts.0.iter().find(|(_, it)| it.is_primary && it.device == device);
        Ok(match found {
            Some((&handle, _)) => handle,
            None => self.contexts.add(Context { device, is_primary: true, ..Context::default() }),
        })
    }

    pub fn retain_primary(&mut self, device: i32) -> Result<Handle> {
        let context = self.primary(device)?;
        self.contexts.get(context)?.retains += 1;
        self.activate(context).map(|()| context)
    }

    /// Gives the thread the primary context of device 0 unless it has a context, as NVIDIA's runtime
    /// does for the libraries that are built on it.
    pub fn start_runtime(&mut self) -> Result {
        self.start()?;
        if top() == 0 {
            push(self.retain_primary(0)?);
        }
        Ok(())
    }

    fn activate(&mut self, handle: Handle) -> Result {
        if !self.contexts.get(handle)?.is_active {
            let name = format!("the default stream of device {}", self.device_of(handle)?);
            let null_stream = self.add_built_in_stream(handle, &name);
            let queues = hardware::queues(self.machine);
            let context = self.contexts.get(handle)?;
            context.is_active = true;
            context.fault = None;
            context.null_stream = null_stream;
            context.queues = queues;
            context.limits = LIMITS;
        }
        Ok(())
    }

    fn create_context(&mut self, device: i32, flags: u32) -> Result<Handle> {
        require_device(device)?;
        let context = self.contexts.add(Context { device, flags, ..Context::default() });
        self.activate(context)?;
        push(context);
        Ok(context)
    }
}

impl Locked {
    /// Waits for a context's work, and destroys everything that the context owns.
    fn end_context(&mut self, handle: Handle) -> Result {
        self.exclusively(|world| {
            world.note_stall();
            // After a fault the streams still take their remaining work off their queues.
            let ends = world.ends_of(handle);
            world.wait_until(|_| ends.iter().all(|end| end.has_passed()));
            ends.iter().for_each(|end| world.order.tell_host(&end.clock()));
        });
        let streams = self.streams.0.iter().filter(|(_, stream)| stream.context == handle);
        for stream in Vec::from_iter(streams.map(|(&stream, _)| stream)) {
            self.destroy_stream(stream)?;
        }
        let modules = self.modules.0.iter().filter(|(_, module)| module.context == handle);
        for module in Vec::from_iter(modules.map(|(&module, _)| module)) {
            self.remove_module(module)?;
        }
        self.events.0.retain(|_, event| event.context != handle);
        self.free_memory_of(handle);
        let context = self.contexts.get(handle)?;
        context.is_active = false;
        context.thread_streams.clear();
        self.peers.forget_context(handle);
        Ok(())
    }

    fn synchronize_context(&mut self, given: Handle) -> Result {
        let context = self.given_or_current(given)?;
        self.ruin(STREAM_CAPTURE_UNSUPPORTED, |capture| capture.context == context)?;
        self.drain(context)
    }
}

export! {
    fn cuDevicePrimaryCtxRetain(world, out: *mut Handle, device: i32) {
        *out = world.retain_primary(device)?;
    }

    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(world, device: i32) {
        let handle = world.primary(device)?;
        let context = world.contexts.get(handle)?;
        context.retains = context.retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if context.retains == 0 {
            world.end_context(handle)?;
        }
    }

    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(world, device: i32) {
        let context = world.primary(device)?;
        world.end_context(context)?;
    }

    fn cuDevicePrimaryCtxGetState(world, device: i32, flags: *mut u32, is_active: *mut i32) {
        let context = world.primary(device).and_then(|context| world.contexts.get(context))?;
        (*flags, *is_active) = (context.flags, context.is_active.into());
    }

    fn cuDevicePrimaryCtxSetFlags | cuDevicePrimaryCtxSetFlags_v2(world, device: i32, flags: u32) {
        world.primary(device).and_then(|context| world.contexts.get(context))?.flags = flags;
    }

    fn cuCtxCreate_v2(world, out: *mut Handle, flags: u32, device: i32) {
        *out = world.create_context(device, flags)?;
    }

    fn cuCtxCreate_v3(world, out: *mut Handle, _list: usize, len: i32, flags: u32, device: i32) {
        if len > 0 {
            return Err(unsupported("execution affinity"));
        }
        *out = world.create_context(device, flags)?;
    }

    fn cuCtxCreate_v4(world, out: *mut Handle, _params: usize, flags: u32, device: i32) {
        *out = world.create_context(device, flags)?;
    }

    fn cuCtxDestroy_v2(world, handle: Handle) {
        let context = world.contexts.get(handle)?;
        require(context.is_active && !context.is_primary, INVALID_CONTEXT)?;
        world.end_context(handle)?;
        if top() == handle {
            pop();
        }
    }

    fn cuCtxGetCurrent(_, out: *mut Handle) {
        *out = top();
    }

    fn cuCtxSetCurrent(world, context: Handle) {
        if context != 0 {
            world.contexts.get(context)?;
        }
        pop();
        if context != 0 {
            push(context);
        }
    }

    fn cuCtxPushCurrent_v2(world, context: Handle) {
        require(context != 0, INVALID_CONTEXT)?;
        world.contexts.get(context)?;
        push(context);
    }

    fn cuCtxPopCurrent_v2(_, out: *mut Handle) {
        store(out.as_mut(), pop().ok_or(INVALID_CONTEXT)?);
    }

    fn cuCtxGetDevice(world, out: *mut i32) {
        *out = world.device_of(top()).or(Err(INVALID_CONTEXT))?;
    }

    fn cuCtxGetDevice_v2(world, out: *mut i32, context: Handle) {
        *out = world.device_of(if context == 0 { top() } else { context }).or(Err(INVALID_CONTEXT))?;
    }

    fn cuCtxGetId(world, context: Handle, out: *mut u64) {
        *out = world.given_or_current(context)? as u64;
    }

    fn cuCtxGetApiVersion(world, context: Handle, out: *mut u32) {
        world.given_or_current(context)?;
        *out = 3020;
    }

    fn cuCtxGetFlags(world, out: *mut u32) {
        *out = world.current_mut()?.flags;
    }

    fn cuCtxSetFlags(world, flags: u32) {
        world.current_mut()?.flags = flags;
    }

    fn cuCtxGetCacheConfig(world, out: *mut u32) {
        *out = world.current_mut()?.cache_config;
    }

    fn cuCtxSetCacheConfig(world, config: u32) {
        require(config <= 3, INVALID_VALUE)?;
        world.current_mut()?.cache_config = config;
    }

    fn cuCtxGetLimit(world, out: *mut usize, limit: u32) {
        *out = *world.current_mut()?.limits.get(limit as usize).ok_or(UNSUPPORTED_LIMIT)?;
    }

    fn cuCtxSetLimit(world, limit: u32, value: usize) {
        *world.current_mut()?.limits.get_mut(limit as usize).ok_or(UNSUPPORTED_LIMIT)? = value;
    }

    fn cuCtxGetStreamPriorityRange(world, least: *mut i32, greatest: *mut i32) {
        world.current()?;
        store(least.as_mut(), 0);
        store(greatest.as_mut(), HIGHEST_PRIORITY);
    }

    fn cuCtxSynchronize(world) {
        world.synchronize_context(0)?;
    }

    fn cuCtxSynchronize_v2(world, context: Handle) {
        world.synchronize_context(context)?;
    }
}
