//! The recent accesses to each word of memory.
//!
//! A word keeps at most four stamps, so the history takes at most eight times the memory that it covers.
//! Forgetting an access can hide a race, but cannot invent one.

use std::collections::HashMap;
use std::ops::Range;

use super::clock::Clock;
use super::hazard::{Harm, Hazard, judge};
use super::order::{Message, Order};
use super::stamp::{Action, Group, Layout, Stamp, Thread};
use crate::checks::{CheckLevel, Checks};
use crate::code::{Scope, Strength};

/// The bytes of memory that a [`Page`] covers.
pub(super) const PAGE: u64 = 1024;
const WORD: u64 = 4;
const MOST_STAMPS: usize = 4;

/// One stamp for each word of a page.
type Layer = [Stamp; (PAGE / WORD) as usize];

#[derive(Default)]
pub(in crate::run) struct Page {
    /// A layer is added only when a word needs it. Most pages have one.
    layers: Vec<Layer>,
    /// What strong writes have attached to each address: for one block, or with `None` for all blocks.
    messages: HashMap<(u64, Option<u64>), Clock>,
}

/// What a page needs to know of the block that accesses it.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) order: &'a Order,
    pub(super) layout: Layout,
    pub(super) checks: &'a Checks,
}

impl Context<'_> {
    #[inline]
    fn is_before(self, earlier: Stamp, later: Stamp) -> bool {
        let Self { order, layout, .. } = self;
        earlier.strength() != Strength::InFlight
            && order.is_before(layout.thread(earlier), layout.time(earlier), layout.thread(later))
    }

    #[inline]
    fn group(self, one: Stamp, other: Stamp) -> Group {
        self.layout.thread(one).group_with(self.layout.thread(other))
    }

    /// Returns the hazard that matters more, or `None` if the checks allow both.
    fn worse(self, one: Option<Hazard>, other: Option<Hazard>) -> Option<Hazard> {
        let level = |hazard: &Hazard| self.checks.level(hazard.check);
        let both = other.into_iter().chain(one).filter(|it| level(it) != CheckLevel::Allow);
        both.max_by_key(|it| (level(it) == CheckLevel::Deny, it.harm))
    }
}

impl Page {
    pub(in crate::run) fn clear(&mut self) {
        self.layers.iter_mut().for_each(|layer| layer.fill(Stamp::default()));
        self.messages.clear();
    }

    /// Records an aligned access of `size` bytes, and returns its worst hazard. `is_same` says that the
    /// access stores the value that is already there.
    #[inline]
    pub(super) fn record(
        &mut self,
        context: Context<'_>,
        stamp: Stamp,
        (address, size): (u64, u64),
        is_same: bool,
    ) -> Option<Hazard> {
        let first = (address % PAGE / WORD) as usize;
        let stamp = stamp.with_bytes(((1 << size.min(WORD)) - 1) << (address % WORD));
        let mut worst = None;
        for word in first..first + size.div_ceil(WORD) as usize {
            if let found @ Some(_) = self.record_word(context, stamp, word, is_same) {
                worst = context.worse(worst, found);
            }
        }
        worst
    }

    #[inline]
    fn record_word(
        &mut self,
        context: Context<'_>,
        mut stamp: Stamp,
        word: usize,
        is_same: bool,
    ) -> Option<Hazard> {
        let mut is_contended = false;
        for layer in &mut self.layers {
            let earlier = layer[word];
            if earlier.bytes() & stamp.bytes() == 0 {
                continue;
            }
            if !context.is_before(earlier, stamp) {
                is_contended |= earlier.action() != Action::Read || stamp.action() != Action::Read;
            } else if supersedes(stamp, earlier) {
                layer[word] = earlier.with_bytes(earlier.bytes() & !stamp.bytes());
            }
        }
        let hazard =
            if is_contended { self.contend(context, &mut stamp, word, is_same) } else { None };
        self.insert(context, stamp, word);
        hazard
    }

    /// Judges an access against the earlier ones that are not ordered before it.
    fn contend(
        &mut self,
        context: Context<'_>,
        stamp: &mut Stamp,
        word: usize,
        is_same: bool,
    ) -> Option<Hazard> {
        let later = *stamp;
        let stamps = self.layers.iter().map(|layer| layer[word]);
        let overlapping = stamps.filter(|it| it.bytes() & later.bytes() != 0);
        let unordered = overlapping.clone().filter(|&it| !context.is_before(it, later));
        let is_write = |stamp: &Stamp| stamp.action() == Action::Write;

        // Threads may store one same value, as in `if (found) flag = 1;`, since their order is
        // irrelevant. The first of those stores has been judged against the reads.
        let twins = unordered.clone().filter(is_write).filter(|_| is_same && is_write(&later));
        let writers = twins.map(|it| it.writers().max(context.group(it, later))).max();
        // A read gets that value if it follows any one of those stores. Only some of them are kept, so
        // each thread in the writers' group is taken to be one of the writers.
        let is_shared = |stamp: Stamp| stamp.writers() != Group::Thread;
        let follows_a_twin = overlapping.clone().any(|it| {
            is_shared(it)
                && (context.group(it, later) <= it.writers() || context.is_before(it, later))
        });
        let is_excused = |earlier: &Stamp| match (earlier.action(), later.action()) {
            (Action::Read, Action::Read) => true,
            (Action::Read | Action::Write, Action::Write) => writers.is_some(),
            (Action::Write, Action::Read) => {
                is_shared(*earlier) && follows_a_twin && earlier.strength() != Strength::InFlight
            }
            _ => false,
        };
        let hazards = unordered.filter(|it| !is_excused(it));
        let hazards = hazards.map(|earlier| judge(earlier, later, context.order, context.layout));
        let worst = hazards.fold(None, |worst, hazard| context.worse(worst, hazard));

        if let Some(writers) = writers {
            *stamp = later.with_writers(writers);
            let stamps = self.layers.iter_mut().map(|layer| &mut layer[word]);
            let twins = stamps.filter(|it| is_write(it) && it.bytes() & later.bytes() != 0);
            twins.for_each(|twin| *twin = twin.with_writers(writers));
        }
        // A copy that reads memory cannot discard or test what it reads.
        let is_copy = later.strength() == Strength::InFlight;
        worst.map(|it| if is_copy { Hazard { harm: Harm::Always, ..it } } else { it })
    }

    /// Keeps two accesses of each kind: the first, and the latest of those whose threads are furthest
    /// from the first's. A thread that has made one of the two then still races with the other.
    #[inline]
    fn insert(&mut self, context: Context<'_>, stamp: Stamp, word: usize) {
        let mut free = None;
        let mut first = None;
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let kept = layer[word];
            if kept.bytes() == 0 {
                free = free.or(Some(index));
            } else if kept.bytes() == stamp.bytes() && kept.is_of_kind(stamp) {
                let Some(first) = first.replace(kept) else { continue };
                if context.group(first, stamp) >= context.group(first, kept) {
                    layer[word] = stamp;
                }
                return;
            }
        }
        let index = free.unwrap_or_else(|| self.make_room(word));
        self.layers[index][word] = stamp;
    }

    /// Returns a layer for another stamp of a word. If the word is full, a read is forgotten before a write.
    fn make_room(&mut self, word: usize) -> usize {
        if self.layers.len() < MOST_STAMPS {
            self.layers.reserve_exact(1);
            self.layers.push([Stamp::default(); (PAGE / WORD) as usize]);
            return self.layers.len() - 1;
        }
        let read = self.layers.iter().rposition(|layer| layer[word].action() == Action::Read);
        read.unwrap_or(MOST_STAMPS - 1)
    }

    /// Turns the in-flight stamps that `thread` made at instruction `at` into the stamps that `landed`
    /// gives. `addresses` are whole words of this page.
    pub(super) fn land(
        &mut self,
        addresses: Range<u64>,
        (thread, at): (Thread, usize),
        layout: Layout,
        landed: impl Fn(Action) -> Stamp,
    ) {
        let first = (addresses.start % PAGE / WORD) as usize;
        let count = (addresses.end - addresses.start).div_ceil(WORD) as usize;
        for stamp in self.layers.iter_mut().flat_map(|layer| &mut layer[first..first + count]) {
            let is_own = layout.thread(*stamp) == thread && layout.instruction(*stamp) == at;
            if is_own && stamp.strength() == Strength::InFlight {
                *stamp =
                    landed(stamp.action()).with_bytes(stamp.bytes()).with_writers(stamp.writers());
            }
        }
    }

    /// Attaches a message to an address, for the readers within `scope` of `block`.
    pub(super) fn send(&mut self, address: u64, block: u64, scope: Scope, message: &Message) {
        self.messages.entry((address / WORD, Some(block))).or_default().merge(&message.block);
        if scope == Scope::Device && !message.device.is_empty() {
            self.messages.entry((address / WORD, None)).or_default().merge(&message.device);
        }
    }

    /// Returns all that has been attached to an address for the threads of `block`.
    #[inline]
    pub(super) fn receive(&self, address: u64, block: u64) -> Option<Message> {
        let [block, device] =
            [Some(block), None].map(|it| self.messages.get(&(address / WORD, it)));
        block.or(device)?;
        let [block, device] = [block, device].map(|it| it.cloned().unwrap_or_default());
        Some(Message { block, device })
    }
}

/// Whether `later`, which is ordered after `earlier`, races with all that `earlier` would race with.
#[inline]
fn supersedes(later: Stamp, earlier: Stamp) -> bool {
    let is_weak = matches!(later.strength(), Strength::Plain | Strength::InFlight);
    later.is_of_kind(earlier) || (later.action() == Action::Write && is_weak)
}
