//! The stamps of each word of a page.
//!
//! A word keeps at most four, so they take at most eight times the memory that they cover. Forgetting an
//! access can hide a race, but cannot invent one.

use std::ops::Range;

use super::hazard::{Context, Harm, Hazard, are_strong, judge};
use super::stamp::{Action, Group, Layout, Stamp};
use crate::code::Strength;
use crate::lanes::{Mask, take_while};

pub(super) const WORD: u64 = 4;
pub(super) const WORDS: usize = 256;
const MOST_STAMPS: usize = 4;

/// One stamp for each word.
type Layer = [Stamp; WORDS];

#[derive(Default)]
pub(super) struct Words {
    /// A layer is added only when a word needs it.
    layers: Vec<Layer>,
}

impl Words {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.layers.clear();
    }

    pub(super) fn stamps(&mut self, words: Range<usize>) -> impl Iterator<Item = &mut Stamp> {
        self.layers.iter_mut().flat_map(move |layer| &mut layer[words.clone()])
    }

    /// Records the accesses that cannot race, whatever is ordered: the first to a word, a thread's further
    /// accesses, and reads of a word that has only been read. Stops at any other, and returns the lanes that
    /// are left.
    #[inline]
    pub(super) fn record_simple(
        &mut self,
        layout: Layout,
        mask: Mask,
        access: impl Fn(usize) -> (usize, Stamp),
    ) -> Mask {
        let replaces =
            |stamp: Stamp, kept: Stamp| kept.bytes() == 0 || layout.replaces(stamp, kept);
        match &mut self.layers[..] {
            [] => mask,
            [only] => take_while(mask, |lane| {
                let (word, stamp) = access(lane);
                replaces(stamp, only[word]) && {
                    only[word] = stamp;
                    true
                }
            }),
            [first, second, others @ ..] => take_while(mask, |lane| {
                let (word, stamp) = access(lane);
                let (first, second) = (&mut first[word], &mut second[word]);
                let joins = |kept: Stamp| stamp.action() == Action::Read && kept.is_like(stamp);
                let apart = |other| layout.group(*first, other);
                if others.iter().any(|layer| layer[word].bytes() != 0) {
                    return false;
                }
                if second.bytes() != 0 {
                    let is_recent = layout.time(*second) == layout.time(stamp);
                    return joins(*first)
                        && joins(*second)
                        && is_recent
                        && apart(*second) >= apart(stamp);
                }
                match *first {
                    kept if replaces(stamp, kept) => *first = stamp,
                    kept if joins(kept) => *second = stamp,
                    _ => return false,
                }
                true
            }),
        }
    }

    /// Records any access, and returns its worst hazard. `is_same` says that the access stores the value that
    /// is already there.
    pub(super) fn record(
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
            } else if stamp.supersedes(earlier) {
                layer[word] = earlier.with_bytes(earlier.bytes() & !stamp.bytes());
            }
        }
        let hazard =
            if is_contended { self.contend(context, &mut stamp, word, is_same) } else { None };
        self.insert(context.layout, stamp, word);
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
        let writers = twins.map(|it| it.writers().max(context.layout.group(it, later))).max();
        // A read gets that value if it follows any one of those stores. Only two of them are kept, so the
        // reader may also have made one of the others, if its warp has ever repeated a store.
        let is_shared = |stamp: Stamp| stamp.writers() != Group::Thread;
        let may_be_writer = context.order.has_repeated_a_store(context.layout.thread(later));
        let follows_a_twin = overlapping.clone().filter(|&it| is_shared(it)).any(|it| {
            context.is_before(it, later)
                || (may_be_writer && context.layout.group(it, later) <= it.writers())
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
        let hazards = hazards.map(|earlier| judge(earlier, later, context));
        let worst = hazards.fold(None, |worst, hazard| context.worse(worst, hazard));

        if let Some(writers) = writers {
            *stamp = later.with_writers(writers);
            let stamps = self.layers.iter_mut().map(|layer| &mut layer[word]);
            let twins = stamps.filter(|it| is_write(it) && it.bytes() & later.bytes() != 0);
            twins.for_each(|twin| *twin = twin.with_writers(writers));
        }
        // A strong write comes before all that follows a read of its value. An access that does not follow
        // this one still races with this one, unless both are reads.
        if context.observes {
            for kept in self.layers.iter_mut().map(|layer| &mut layer[word]) {
                if kept.action() != Action::Read
                    && are_strong(*kept, later, context.layout)
                    && worst.is_none()
                {
                    *kept = kept.with_bytes(kept.bytes() & !later.bytes());
                }
            }
        }
        // A copy that reads memory cannot discard or test what it reads.
        let is_copy = later.strength() == Strength::InFlight;
        worst.map(|it| if is_copy { Hazard { harm: Harm::Always, ..it } } else { it })
    }

    /// Keeps two accesses of each kind: the first, and a later one. For the later one, another block's is
    /// preferred to another warp's, and that to another lane's. A thread that is ordered after one of the two
    /// is then likely to race with the other.
    #[inline]
    pub(super) fn insert(&mut self, layout: Layout, stamp: Stamp, word: usize) {
        let mut free = None;
        let mut first = None;
        for (index, layer) in self.layers.iter_mut().enumerate() {
            let kept = layer[word];
            if kept.bytes() == 0 {
                free = free.or(Some(index));
            } else if kept.is_like(stamp) {
                let Some(first) = first.replace(kept) else { continue };
                if layout.group(first, stamp) >= layout.group(first, kept) {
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
            self.layers.push([Stamp::default(); WORDS]);
            return self.layers.len() - 1;
        }
        let read = self.layers.iter().rposition(|layer| layer[word].action() == Action::Read);
        read.unwrap_or(MOST_STAMPS - 1)
    }
}
