//! Copies between the host and the device, and within them.

use std::ops::Range;

use super::heap::Kind;
use crate::code::*;
use crate::export::CALL;
use crate::report::{report_once, unsupported};
use crate::stream::op::{Op, footprint};
use crate::world::{Handle, Locked, World};

/// An upload of this size from pageable memory waits for its stream.
const LARGE_UPLOAD: usize = 64 << 20;

/// Memory that is made of rows of equal length. Linear memory is one row.
#[derive(Clone, Copy)]
pub struct Rows {
    pub start: usize,
    pub width: usize,
    pub height: usize,
    /// The distance from the start of one row to the start of the next.
    pub pitch: usize,
}

impl Rows {
    pub fn linear(start: usize, bytes: usize) -> Self {
        Self { start, width: bytes, height: 1, pitch: bytes }
    }

    pub fn is_empty(self) -> bool {
        self.width == 0 || self.height == 0
    }

    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.height).map(move |row| self.start + row * self.pitch);
        starts.map(move |start| start..start + self.width)
    }
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub struct End {
    rows: Rows,
    /// Whether the memory may be ordinary memory of the host, which CUDA does not know.
    may_be_pageable: bool,
}

impl End {
    pub fn device(start: usize, bytes: usize) -> Self {
        Self { rows: Rows::linear(start, bytes), may_be_pageable: false }
    }

    pub fn any(start: usize, bytes: usize) -> Self {
        Self { rows: Rows::linear(start, bytes), may_be_pageable: true }
    }
}

/// When a copy reads a source that is pageable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    ReadNow,
    /// A graph reads the source at each launch.
    ReadWhenRun,
}

/// Whether a copy waits for its stream before it returns.
#[derive(Clone, Copy)]
enum On {
    Stream(Handle),
    /// The copy is on the null stream, and waits unless both of its ends are on a device.
    Host,
}

impl World {
    /// Fails unless all of `rows`, which is not empty, lies within one allocation.
    pub fn require_inside(&self, rows: Rows) -> Result {
        require(rows.height == 1 || rows.width <= rows.pitch, INVALID_VALUE)?;
        let bytes = rows.pitch.saturating_mul(rows.height - 1).saturating_add(rows.width);
        if self.heap.holds(rows.start, bytes) {
            return Ok(());
        }
        let place = self.heap.describe(rows.start);
        report_once(format!("{}: {bytes} bytes at {place} are out of bounds", CALL.get()));
        Err(INVALID_VALUE)
    }

    fn is_pageable(&self, end: End) -> bool {
        end.may_be_pageable && self.heap.find(end.rows.start).is_none()
    }

    /// Returns the null stream of each live context that has allocated one of `ends`.
    fn null_streams_of(&self, ends: impl Iterator<Item = End>) -> Vec<Handle> {
        let blocks = ends.filter_map(|end| self.heap.find(end.rows.start));
        let contexts = blocks.map(|block| &self.contexts.0[&block.context]);
        contexts.filter(|context| context.is_active).map(|context| context.null_stream).collect()
    }

    /// Makes `stream` wait for the work that `other` has now.
    fn follow(&mut self, stream: Handle, other: Handle) -> Result {
        let end = self.mark(other)?;
        self.enqueue(stream, Op::After(end))
    }

    /// Returns the work of a copy that is not empty.
    pub fn copy_op(&self, to: End, from: End, source: Source) -> Result<Op> {
        let known = |end: End| (!self.is_pageable(end)).then_some(end.rows);
        require(to.rows.start != 0 && from.rows.start != 0, INVALID_VALUE)?;
        known(to).into_iter().chain(known(from)).try_for_each(|it| self.require_inside(it))?;
        let ranges = |end| known(end).into_iter().flat_map(Rows::ranges);
        let footprint = footprint(ranges(from), ranges(to));
        let bytes = |row: Range<usize>| unsafe {
            std::slice::from_raw_parts(row.start as *const u8, row.len())
        };
        let is_staged = self.is_pageable(from) && source == Source::ReadNow;
        let staged = is_staged.then(|| Vec::from_iter(from.rows.ranges().map(bytes)).concat());
        Ok(Op::access(footprint, move || {
            let from = match &staged {
                Some(staged) => {
                    Rows { start: staged.as_ptr() as usize, pitch: from.rows.width, ..from.rows }
                }
                None => from.rows,
            };
            for (to, from) in to.rows.ranges().zip(from.ranges()) {
                unsafe { (from.start as *const u8).copy_to(to.start as *mut u8, from.len()) };
            }
        }))
    }
}

impl Locked {
    fn copy(&mut self, mut to: End, mut from: End, on: On) -> Result {
        let stream = match on {
            On::Stream(stream) => stream,
            On::Host => 0,
        };
        let (resolved, context) = self.resolve(stream)?;
        if to.rows.is_empty() {
            return Ok(());
        }
        let device = self.device_of(context)?;
        let is_captured = self.tips(resolved)?.is_some();
        let owners = [to, from].map(|end| self.heap.kind(end.rows.start).and_then(Kind::device));
        let is_remote = owners.iter().flatten().any(|&owner| owner != device);
        if is_remote && self.machine.corrupts_peer_copies {
            to.rows.width = to.rows.width.min(4096);
            from.rows.width = to.rows.width;
        }
        if !is_captured
            && self.is_pageable(from)
            && from.rows.width.saturating_mul(from.rows.height) >= LARGE_UPLOAD
        {
            self.synchronize(stream)?;
        }
        let op = self.copy_op(
            to,
            from,
            if is_captured { Source::ReadWhenRun } else { Source::ReadNow },
        )?;
        // On the null stream, a copy between devices is ordered with the null streams of both.
        let is_null = resolved == self.contexts.get(context)?.null_stream;
        let tied = self.null_streams_of([to, from].into_iter().filter(|_| is_null && is_remote));
        tied.iter().try_for_each(|&other| self.follow(resolved, other))?;
        self.launch(stream, &[op])?;
        tied.iter().try_for_each(|&other| self.follow(other, resolved))?;
        let waits = self.is_pageable(to) || (matches!(on, On::Host) && owners.contains(&None));
        if waits && !is_captured { self.synchronize(stream) } else { Ok(()) }
    }

    fn copy_2d(&mut self, copy: &Copy2d, on: On) -> Result {
        let end = |end: &End2d| {
            let (start, may_be_pageable) = match end.kind {
                1 => (end.host, true),
                2 => (end.device, false),
                3 => return Err(unsupported("CUDA arrays")),
                4 => (end.device, true),
                _ => return Err(INVALID_VALUE),
            };
            let start = start.wrapping_add(end.y.wrapping_mul(end.pitch)).wrapping_add(end.x);
            let rows = Rows { start, width: copy.width, height: copy.height, pitch: end.pitch };
            Ok(End { rows, may_be_pageable })
        };
        self.copy(end(&copy.to)?, end(&copy.from)?, on)
    }
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    from: End2d,
    to: End2d,
    width: usize,
    height: usize,
}

#[repr(C)]
struct End2d {
    x: usize,
    y: usize,
    /// A `CUmemorytype`: host, device, array or unified, from 1.
    kind: u32,
    host: usize,
    device: usize,
    array: Handle,
    pitch: usize,
}

/// Exports the two forms of a linear copy whose ends are made by these constructors of [`End`].
macro_rules! copies {
    ($($blocking:ident, $queued:ident: $to:ident, $from:ident;)*) => {$(export! {
        #[ptds]
        fn $blocking(world, to: usize, from: usize, bytes: usize) {
            world.copy(End::$to(to, bytes), End::$from(from, bytes), On::Host)?;
        }

        #[ptsz]
        fn $queued(world, to: usize, from: usize, bytes: usize, stream: Handle) {
            world.copy(End::$to(to, bytes), End::$from(from, bytes), On::Stream(stream))?;
        }
    })*};
}

copies! {
    cuMemcpy, cuMemcpyAsync: any, any;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: device, any;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: any, device;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: device, device;
}

export! {
    #[ptds]
    fn cuMemcpyPeer(world, to: usize, _to_context: Handle, from: usize, _from_context: Handle, bytes: usize) {
        world.copy(End::device(to, bytes), End::device(from, bytes), On::Host)?;
    }

    #[ptsz]
    fn cuMemcpyPeerAsync(
        world,
        to: usize,
        _to_context: Handle,
        from: usize,
        _from_context: Handle,
        bytes: usize,
        stream: Handle,
    ) {
        world.copy(End::device(to, bytes), End::device(from, bytes), On::Stream(stream))?;
    }

    #[ptds]
    fn cuMemcpy2D_v2 | cuMemcpy2DUnaligned_v2(world, copy: &Copy2d) {
        world.copy_2d(copy, On::Host)?;
    }

    #[ptsz]
    fn cuMemcpy2DAsync_v2(world, copy: &Copy2d, stream: Handle) {
        world.copy_2d(copy, On::Stream(stream))?;
    }
}
