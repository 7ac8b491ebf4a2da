//! Signals between a stream and the host: words of memory, callbacks and host functions.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;

use super::op::{Op, footprint};
use super::worker::in_callback;
use crate::code::*;
use crate::module::printf;
use crate::world::Handle;

export! {
    #[ptsz]
    fn cuStreamWaitValue32 | cuStreamWaitValue32_v2(
        world,
        stream: Handle,
        address: usize,
        value: u32,
        flags: u32,
    ) {
        require(address.is_multiple_of(4) && world.heap.holds(address, 4), INVALID_VALUE)?;
        let _block = world.heap.find(address).ok_or(INVALID_VALUE)?.clone();
        world.launch(stream, &[Op::Value { address, value, flags, _block }])?;
    }

    #[ptsz]
    fn cuStreamWriteValue32 | cuStreamWriteValue32_v2(
        world,
        stream: Handle,
        address: usize,
        value: u32,
        _flags: u32,
    ) {
        require(address.is_multiple_of(4) && world.heap.holds(address, 4), INVALID_VALUE)?;
        let write = Op::run(move |world, stream| {
            let word = footprint(None, Some(address..address + 4));
            let _kept = world.heap.keep(&word)?;
            world.heap.note_writes(&word.writes);
            world.signal_host(stream);
            AtomicU32::from_ptr(address as *mut u32).store(value, Release);
            Ok(())
        });
        world.launch(stream, &[write])?;
    }

    #[ptsz]
    fn cuStreamAddCallback(
        world,
        handle: Handle,
        callback: Option<extern "C" fn(Handle, Code, usize)>,
        data: usize,
        flags: u32,
    ) {
        let callback = callback.filter(|_| flags == 0).ok_or(INVALID_VALUE)?;
        let (stream, _) = world.resolve(handle)?;
        world.refuse_capturing(stream)?;
        world.launch(handle, &[Op::Callback(Arc::new(move |code| callback(handle, code, data)))])?;
    }

    #[ptsz]
    fn cuLaunchHostFunc(world, stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        world.launch(stream, &[host_function(function.ok_or(INVALID_VALUE)?, data)])?;
    }

    #[ptsz]
    fn cuLaunchHostFunc_v2(
        world,
        stream: Handle,
        function: Option<extern "C" fn(usize)>,
        data: usize,
        _sync_mode: u32,
    ) {
        world.launch(stream, &[host_function(function.ok_or(INVALID_VALUE)?, data)])?;
    }
}

fn host_function(function: extern "C" fn(usize), data: usize) -> Op {
    Op::run(move |world, stream| {
        in_callback(world, stream, || {
            printf::flush();
            function(data);
        });
        Ok(())
    })
}
