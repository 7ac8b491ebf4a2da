//! Happens-before: which accesses are ordered before the next one of each thread in a block.
//!
//! Barriers order accesses directly. Between other threads, PTX orders them in four steps:
//!
//! 1. A fence *releases* the accesses that its thread knows of.
//! 2. A later strong write of that thread attaches them to its address, in a [`Mailbox`].
//! 3. Another thread's strong read of that address *observes* the message.
//! 4. A later fence of that thread *acquires* what it has observed.
//!
//! A barrier passes on all that its threads have released or observed, so different threads of a block
//! may take the steps. Whole-block and whole-warp barriers are kept as single times, and a kernel that
//! has no others never makes a [`Clock`].

use std::mem::take;

use super::clock::Clock;
use super::messages::Mailbox;
use super::stamp::{Group, Thread, Time};
use crate::code::Scope;
use crate::lanes::{Mask, WARP, for_lanes, lanes};

/// The accesses that were released to each scope.
#[derive(Clone, Default)]
struct Message {
    block: Clock,
    device: Clock,
}

impl Message {
    fn merge(&mut self, other: &Self) {
        self.block.merge(&other.block);
        self.device.merge(&other.device);
    }
}

/// What a thread knows of other threads' accesses, and passes on at a barrier.
#[derive(Clone, Default)]
pub(in crate::run) struct View {
    /// The accesses that happen before the thread's next one.
    known: Clock,
    released: Message,
    observed: Message,
}

impl View {
    fn merge(&mut self, other: &Self) {
        self.known.merge(&other.known);
        self.released.merge(&other.released);
        self.observed.merge(&other.observed);
    }

    fn is_same(&self, other: &Self) -> bool {
        self.clocks().into_iter().zip(other.clocks()).all(|(own, other)| own.is_same(other))
    }

    fn clocks(&self) -> [&Clock; 5] {
        let Self { known, released, observed } = self;
        [known, &released.block, &released.device, &observed.block, &observed.device]
    }

    /// Merges all of `views`. Neighbouring lanes usually have the same view, which is merged once.
    fn merge_all<'a>(&mut self, views: impl Iterator<Item = &'a Self>) {
        let mut last = None;
        for view in views {
            if !last.replace(view).is_some_and(|last| view.is_same(last)) {
                self.merge(view);
            }
        }
    }
}

#[derive(Default)]
struct WarpOrder {
    /// When all lanes last passed a `__syncwarp`.
    synchronized: Time,
    /// When all lanes last took part in one shuffle, vote or other warp-level operation.
    converged: Time,
    /// When each lane last took part in such an operation without some other lanes.
    met: [Time; WARP],
    /// Whether a lane has stored a value that was already there.
    has_repeated_a_store: bool,
    /// What each lane knows beyond [`Order::common`]. This is empty until a lane knows more.
    views: Vec<View>,
}

pub(in crate::run) struct Order {
    block: u64,
    now: Time,
    /// Whether an access has the time `now`. Time stands still otherwise, so that it fits a stamp.
    is_now_used: bool,
    /// When the whole block last passed a barrier.
    synchronized: Time,
    /// What all threads knew at that barrier.
    common: View,
    warps: Vec<WarpOrder>,
    /// What has been released to this block, through shared or global memory.
    mailbox: Mailbox,
}

impl Order {
    pub(in crate::run) fn new(warps: usize) -> Self {
        let warps = (0..warps).map(|_| WarpOrder::default()).collect();
        Self {
            block: 0,
            now: 0,
            is_now_used: false,
            synchronized: 0,
            common: View::default(),
            warps,
            mailbox: Mailbox::default(),
        }
    }

    pub(in crate::run) fn start(&mut self, block: u64) {
        (self.block, self.now, self.is_now_used, self.synchronized) = (block, 0, false, 0);
        (self.common, self.mailbox) = Default::default();
        self.warps.fill_with(WarpOrder::default);
    }

    #[inline]
    pub(super) fn block(&self) -> u64 {
        self.block
    }

    #[inline]
    pub(super) fn thread(&self, warp: usize, lane: usize) -> Thread {
        Thread::new(self.block, warp * WARP + lane)
    }

    /// Returns the time for an access that is made now.
    #[inline]
    pub(in crate::run) fn now(&mut self) -> Time {
        self.is_now_used = true;
        self.now
    }

    /// Returns a time that is after all accesses so far, and not after any later access.
    #[inline]
    fn tick(&mut self) -> Time {
        self.now += Time::from(take(&mut self.is_now_used));
        self.now
    }

    /// Whether the access of `other` at `time` happens before the next access of `own`, which is a
    /// thread of this block.
    #[inline]
    pub(super) fn is_before(&self, other: Thread, time: Time, own: Thread) -> bool {
        let warp = &self.warps[own.index() / WARP];
        match own.group_with(other) {
            Group::Thread => true,
            Group::Warp | Group::Block if time < self.synchronized => true,
            Group::Warp if time < warp.synchronized => true,
            _ if self.common.known.is_empty() && warp.views.is_empty() => false,
            _ => {
                let view = warp.views.get(own.index() % WARP);
                view.into_iter().chain([&self.common]).any(|view| view.known.holds(other, time))
            }
        }
    }

    /// Whether `own` has observed a release of the access of `other` at `time`, with or without a fence since.
    pub(super) fn has_observed(&self, other: Thread, time: Time, own: Thread) -> bool {
        let view = self.warps[own.index() / WARP].views.get(own.index() % WARP);
        let mut messages = view.into_iter().chain([&self.common]).map(|view| &view.observed);
        messages.any(|it| it.block.holds(other, time) || it.device.holds(other, time))
    }

    pub(super) fn note_repeated_store(&mut self, warp: usize) {
        self.warps[warp].has_repeated_a_store = true;
    }

    /// Whether a lane of the thread's warp has stored a value that was already there.
    pub(super) fn has_repeated_a_store(&self, thread: Thread) -> bool {
        self.warps[thread.index() / WARP].has_repeated_a_store
    }

    /// Whether two lanes of one warp have both taken part in a warp-level operation since `time`.
    pub(super) fn have_met(&self, threads: [Thread; 2], time: Time) -> bool {
        threads.iter().all(|thread| {
            let warp = &self.warps[thread.index() / WARP];
            time < warp.converged.max(warp.met[thread.index() % WARP])
        })
    }

    /// Notes a barrier that all threads of the block have passed, or have exited before.
    pub(in crate::run) fn synchronize_block(&mut self) {
        self.synchronized = self.tick();
        for warp in self.warps.iter_mut().filter(|warp| !warp.views.is_empty()) {
            self.common.merge_all(warp.views.iter());
            warp.views.clear();
        }
    }

    /// Notes a `__syncwarp`. `mask` is all ones if the other lanes have exited.
    pub(in crate::run) fn synchronize_lanes(&mut self, warp: usize, mask: Mask) {
        if mask == Mask::MAX {
            self.warps[warp].synchronized = self.tick();
        }
        if mask != Mask::MAX || !self.warps[warp].views.is_empty() {
            let view = self.arrive(warp, mask);
            for_lanes(mask, |lane| self.views(warp)[lane] = view.clone());
        }
    }

    /// Notes a warp-level operation that promises no order of memory accesses, such as a shuffle. `mask`
    /// is all ones if the other lanes have exited.
    #[inline]
    pub(in crate::run) fn meet(&mut self, warp: usize, mask: Mask) {
        let now = self.tick();
        match mask {
            Mask::MAX => self.warps[warp].converged = now,
            _ => for_lanes(mask, |lane| self.warps[warp].met[lane] = now),
        }
    }

    /// Adds what some lanes know to a barrier at which they arrive.
    pub(in crate::run) fn arrive_at(&mut self, barrier: &mut View, warp: usize, mask: Mask) {
        barrier.merge(&self.arrive(warp, mask));
    }

    /// Tells some lanes all that the arrivals at a barrier knew.
    pub(in crate::run) fn pass(&mut self, barrier: &View, warp: usize, mask: Mask) {
        self.update(warp, mask, |view| view.merge(barrier));
    }

    /// Returns all that these lanes know, including their own accesses so far.
    fn arrive(&mut self, warp: usize, mask: Mask) -> View {
        let (now, first) = (self.tick(), self.thread(warp, 0));
        let WarpOrder { synchronized, converged, ref views, .. } = self.warps[warp];
        let mut all = self.common.clone();
        all.merge_all(lanes(mask).filter_map(|lane| views.get(lane)));
        all.known.merge(&Clock::of_lanes(first, mask, now));
        // Kernels let one lane signal for its whole warp after a shuffle, so the lane passes on the
        // accesses that its warp made before the shuffle.
        if synchronized.max(converged) > self.synchronized {
            all.known.merge(&Clock::of_lanes(first, Mask::MAX, synchronized.max(converged)));
        }
        all
    }

    /// The first of the four steps. Lanes that take it together release each other's accesses too.
    pub(in crate::run) fn release(&mut self, warp: usize, mask: Mask, scope: Scope) {
        let mut known = self.arrive(warp, mask).known;
        if self.synchronized > 0 {
            known.merge(&Clock::of_block(self.thread(warp, 0), self.synchronized));
        }
        // The clock `known` includes these lanes' earlier releases, so it can replace their clocks.
        self.update(warp, mask, |view| {
            view.released.block = known.clone();
            if scope == Scope::Device {
                view.released.device = known.clone();
            }
        });
    }

    /// The second step. `device` is the mailbox of the address for other blocks, if the write's scope has
    /// them.
    #[inline]
    pub(super) fn send(
        &mut self,
        warp: usize,
        lane: usize,
        address: u64,
        mut device: Option<&mut Mailbox>,
    ) {
        for View { released, .. } in
            self.warps[warp].views.get(lane).into_iter().chain([&self.common])
        {
            self.mailbox.send(address, &released.block);
            device.iter_mut().for_each(|mailbox| mailbox.send(address, &released.device));
        }
    }

    /// The third step.
    #[inline]
    pub(super) fn observe(&mut self, warp: usize, lane: usize, address: u64, device: &Mailbox) {
        let (block, device) = (self.mailbox.receive(address), device.receive(address));
        if !block.is_empty() || !device.is_empty() {
            let message = Message { block: block.clone(), device: device.clone() };
            self.views(warp)[lane].observed.merge(&message);
        }
    }

    /// The last of the four steps.
    pub(in crate::run) fn acquire(&mut self, warp: usize, mask: Mask, scope: Scope) {
        let common = self.common.observed.clone();
        if self.warps[warp].views.is_empty() && common.block.is_empty() && common.device.is_empty()
        {
            return;
        }
        self.update(warp, mask, |View { known, observed, .. }| {
            for message in [observed, &common] {
                known.merge(&message.block);
                if scope == Scope::Device {
                    known.merge(&message.device);
                }
            }
        });
    }

    /// Applies `change` to each lane's view. Neighbouring lanes that had the same view share the result.
    fn update(&mut self, warp: usize, mask: Mask, change: impl Fn(&mut View)) {
        let views = self.views(warp);
        let mut last: Option<(View, usize)> = None;
        for lane in lanes(mask) {
            match &last {
                Some((before, other)) if before.is_same(&views[lane]) => {
                    views[lane] = views[*other].clone()
                }
                _ => {
                    last = Some((views[lane].clone(), lane));
                    change(&mut views[lane]);
                }
            }
        }
    }

    fn views(&mut self, warp: usize) -> &mut [View] {
        let views = &mut self.warps[warp].views;
        views.resize_with(WARP, View::default);
        views
    }
}
