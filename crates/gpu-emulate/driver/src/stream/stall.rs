//! Calls that wait for the device, and the other threads' calls that wait for them.

use super::order::Point;
use crate::code::Result;
use crate::world::{Handle, Locked, PROGRESS};

impl Locked {
    /// Waits for all the work that `context` has queued, be it running or held.
    pub fn drain(&mut self, context: Handle) -> Result {
        self.note_stall();
        let ends = self.ends_of(context);
        self.wait_for_points(context, &ends)
    }

    /// Like [`drain`](Self::drain), and other threads' calls wait meanwhile.
    pub fn stall_everyone(&mut self, context: Handle) -> Result {
        self.exclusively(|world| world.drain(context))
    }

    pub fn exclusively<R>(&mut self, call: impl FnOnce(&mut Self) -> R) -> R {
        self.stalls += 1;
        let result = call(self);
        self.end_stall();
        result
    }

    /// Starts a stall that waits for every context, as if on another thread.
    pub fn stall_in_background(&mut self) {
        self.stalls += 1;
        let ends: Vec<_> = self.streams.0.values().map(|stream| stream.end.clone()).collect();
        std::thread::spawn(move || {
            let mut world = Locked::new();
            world.wait_until(|_| ends.iter().all(Point::has_passed));
            world.end_stall();
        });
    }

    fn end_stall(&mut self) {
        self.stalls -= 1;
        PROGRESS.notify_all();
    }

    pub fn wait_for_stalls(&mut self) {
        self.controls.stalled += 1;
        self.wait_until(|world| world.stalls == 0);
        self.controls.stalled -= 1;
    }
}
