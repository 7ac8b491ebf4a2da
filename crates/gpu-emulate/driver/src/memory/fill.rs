//! The functions that fill memory with one value.

use super::copy::Rows;
use crate::code::*;
use crate::stream::op::{Op, footprint};
use crate::world::{Handle, Locked};

impl Locked {
    /// Fills `height` rows of `len` elements. With no stream, the fill is on the null stream, and is
    /// waited for only if the host can access the memory.
    fn fill<T: Copy + Send + Sync + 'static>(
        &mut self,
        start: usize,
        [pitch, len, height]: [usize; 3],
        value: T,
        stream: Option<Handle>,
    ) -> Result {
        self.resolve(stream.unwrap_or(0))?;
        let rows = Rows { start, width: len.saturating_mul(size_of::<T>()), height, pitch };
        if rows.is_empty() {
            return Ok(());
        }
        require((start | pitch).is_multiple_of(size_of::<T>()), INVALID_VALUE)?;
        self.require_inside(rows)?;
        let fill = Op::access(footprint(None, rows.ranges()), move || {
            for row in rows.ranges() {
                unsafe { std::slice::from_raw_parts_mut(row.start as *mut T, len) }.fill(value);
            }
        });
        self.launch(stream.unwrap_or(0), &[fill])?;
        if stream.is_none() && self.heap.is_on_host(start) { self.synchronize(0) } else { Ok(()) }
    }
}

macro_rules! fills {
    ($($type:ty: $linear:ident, $queued:ident, $rows:ident, $queued_rows:ident;)*) => {$(export! {
        #[ptds]
        fn $linear(world, to: usize, value: $type, len: usize) {
            world.fill(to, [0, len, 1], value, None)?;
        }

        #[ptsz]
        fn $queued(world, to: usize, value: $type, len: usize, stream: Handle) {
            world.fill(to, [0, len, 1], value, Some(stream))?;
        }

        #[ptds]
        fn $rows(world, to: usize, pitch: usize, value: $type, len: usize, height: usize) {
            world.fill(to, [pitch, len, height], value, None)?;
        }

        #[ptsz]
        fn $queued_rows(
            world,
            to: usize,
            pitch: usize,
            value: $type,
            len: usize,
            height: usize,
            stream: Handle,
        ) {
            world.fill(to, [pitch, len, height], value, Some(stream))?;
        }
    })*};
}

fills! {
    u8: cuMemsetD8_v2, cuMemsetD8Async, cuMemsetD2D8_v2, cuMemsetD2D8Async;
    u16: cuMemsetD16_v2, cuMemsetD16Async, cuMemsetD2D16_v2, cuMemsetD2D16Async;
    u32: cuMemsetD32_v2, cuMemsetD32Async, cuMemsetD2D32_v2, cuMemsetD2D32Async;
}
