//! Recording a warp's access.

use std::ops::Range;

use super::hazard::{Context, Hazard};
use super::history::{PAGE, Page};
use super::order::Order;
use super::stamp::{Action, Stamp, Thread, Time};
use super::words::WORD;
use crate::code::{Access, Scope, Strength};
use crate::lanes::{Lanes, Mask, first, for_lanes, lanes, select};
use crate::run::launch::Launch;
use crate::run::place::{Memory, Place};
use crate::run::turn::Turn;

/// Returns an empty history for this much shared memory.
pub(in crate::run) fn pages_for(bytes: u64) -> Vec<Page> {
    (0..bytes.div_ceil(PAGE)).map(|_| Page::default()).collect()
}

/// One access of a warp to one kind of memory.
struct Recording<'a, F> {
    launch: &'a Launch<'a>,
    order: &'a mut Order,
    hazards: &'a mut Vec<(usize, Hazard)>,
    warp: usize,
    /// The stamp of the warp's first lane.
    stamp: Stamp,
    size: u64,
    /// The scope in which the access sends and receives messages, if it is strong.
    scope: Option<Scope>,
    observes: bool,
    addresses: &'a Lanes,
    perform: F,
}

impl<F: FnMut(Mask) -> Mask> Recording<'_, F> {
    /// Splits `mask` into the lanes that access each page.
    #[inline]
    fn by_pages(&mut self, mut mask: Mask, mut each: impl FnMut(&mut Self, u64, Mask)) {
        while mask != 0 {
            let number = self.addresses[first(mask)] / PAGE;
            // Usually all lanes access one page, which a loop without comparisons can confirm faster.
            let mut apart = 0;
            for_lanes(mask, |lane| apart |= self.addresses[lane] ^ (number * PAGE));
            let within = if apart < PAGE {
                mask
            } else {
                select(mask, |lane| self.addresses[lane] / PAGE == number)
            };
            each(self, number, within);
            mask &= !within;
        }
    }

    #[inline]
    fn on_page(&mut self, page: &mut Page, mask: Mask) {
        let same = (self.perform)(mask);
        if same != 0 {
            self.order.note_repeated_store(self.warp);
        }
        let Launch { layout, settings, .. } = self.launch;
        let context = Context {
            order: self.order,
            layout: *layout,
            checks: &settings.checks,
            code: self.launch.code(),
            observes: self.observes,
        };
        page.record(context, self.stamp, (self.addresses, self.size), (mask, same), self.hazards);
        if let Some(scope) = self.scope {
            self.exchange_messages(page, mask, scope);
        }
    }

    fn exchange_messages(&mut self, page: &mut Page, mask: Mask, scope: Scope) {
        let action = self.stamp.action();
        let offsets = (0..self.size).step_by(WORD as usize);
        for (lane, offset) in lanes(mask).flat_map(|lane| offsets.clone().map(move |it| (lane, it)))
        {
            let address = self.addresses[lane] + offset;
            if action != Action::Write {
                self.order.observe(self.warp, lane, address, &page.mailbox);
            }
            if action != Action::Read {
                let device = Some(&mut page.mailbox).filter(|_| scope == Scope::Device);
                self.order.send(self.warp, lane, address, device);
            }
        }
    }
}

impl Turn<'_> {
    fn records(&self) -> bool {
        self.launch.looks_for_races && self.launch.layout.has_room_for(self.order.block())
    }

    /// Records that the lanes of `mask` access `memory`, and appends their hazards to `self.hazards`.
    ///
    /// `perform` makes the access for some of the lanes, and returns those that stored the value which was
    /// already there. Other blocks cannot record an access to the same words while it runs, so the history
    /// and the memory always agree on which access came first.
    #[inline]
    pub(in crate::run) fn record(
        &mut self,
        (memory, mask): (Memory, Mask),
        (action, access): (Action, &Access),
        addresses: &Lanes,
        mut perform: impl FnMut(Mask) -> Mask,
    ) {
        if !self.records() {
            perform(mask);
            return;
        }
        let (launch, warp, now) = (self.launch, self.warp.index, self.order.now());
        let kind = (action, access.strength);
        let stamp = launch.layout.stamp(self.order.thread(warp, 0), now, self.at, kind);
        let scope = match (access.strength.scope(), memory) {
            (Some(_), Memory::Shared) => Some(Scope::Block),
            (scope, _) => scope,
        };
        let (order, hazards, size) = (&mut *self.order, &mut self.hazards, access.bytes());
        let observes = scope.is_some() && (action == Action::Read || access.ordering.acquires);
        let mut recording = Recording {
            launch,
            order,
            hazards,
            warp,
            stamp,
            size,
            scope,
            observes,
            addresses,
            perform,
        };
        recording.by_pages(mask, |recording, number, mask| match memory {
            Memory::Shared => recording.on_page(&mut self.shared.history[number as usize], mask),
            _ => recording.on_page(&mut self.pages.lock(&launch.history, number), mask),
        });
    }

    /// Notes that an asynchronous copy has finished at `time`. The copy was started at instruction `at`
    /// by the block's thread with the index `thread`.
    pub(in crate::run) fn land(&mut self, place: Place, (thread, at): (usize, usize), time: Time) {
        if !self.records() {
            return;
        }
        let (layout, thread) = (self.launch.layout, Thread::new(self.order.block(), thread));
        let landed = |action| layout.stamp(thread, time, at, (action, Strength::Plain));
        let Range { mut start, end } = place.addresses();
        while start < end {
            let number = start / PAGE;
            let part = start..end.min((number + 1) * PAGE);
            start = part.end;
            let land = |page: &mut Page| page.land(part, (thread, at), layout, landed);
            match place.memory {
                Memory::Shared => land(&mut self.shared.history[number as usize]),
                _ => land(&mut self.pages.lock(&self.launch.history, number)),
            }
        }
    }
}
