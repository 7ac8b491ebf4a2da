//! Vector clocks for millions of threads.
//!
//! A clock is a tree whose branches are the digits of a thread's number in base 32. The last digit is
//! the lane and the one before it is the warp, so one node can give a time to a whole warp or block.
//! Nodes never change, and clocks share them. So copying a clock costs nothing, and merging two costs
//! only as much as they differ.

use std::sync::Arc;

use super::stamp::{Thread, Time};
use crate::lanes::{Mask, WARP, lanes};

const DIGIT_BITS: u32 = WARP.ilog2();

/// A set of accesses. For each thread it has a time, and holds the thread's accesses before that time.
#[derive(Clone, Default)]
pub(super) struct Clock(Option<Arc<Node>>);

struct Node {
    /// The number of digits below this node. A lane has 0, a warp 1, and a block 2.
    height: u32,
    /// The time of every thread below this node is at least this.
    time: Time,
    /// The digits that have a child. `children` lists those children in order.
    digits: Mask,
    children: Box<[Arc<Node>]>,
}

impl Node {
    fn leaf(height: u32, time: Time) -> Arc<Self> {
        Arc::new(Self { height, time, digits: 0, children: Box::default() })
    }

    fn above(child: Arc<Self>, digits: Mask) -> Arc<Self> {
        let children = lanes(digits).map(|_| Arc::clone(&child)).collect();
        Arc::new(Self { height: child.height + 1, time: 0, digits, children })
    }

    fn child(&self, digit: usize) -> Option<&Arc<Self>> {
        let index = (self.digits & !(Mask::MAX << digit)).count_ones();
        (self.digits & 1 << digit != 0).then(|| &self.children[index as usize])
    }

    /// Returns one of the two nodes itself if that one holds all of the other, so that later merges
    /// recognize it.
    fn merged(own: &Arc<Self>, other: &Arc<Self>) -> Arc<Self> {
        if Arc::ptr_eq(own, other) {
            return Arc::clone(own);
        }
        if own.height != other.height {
            let (low, high) = if own.height < other.height { (own, other) } else { (other, own) };
            return Self::merged(high, &Self::above(Arc::clone(low), 1));
        }
        let (time, digits) = (own.time.max(other.time), own.digits | other.digits);
        // A small clock is usually merged into a large one, so only the small one's children are visited.
        let (large, small) =
            if own.children.len() < other.children.len() { (other, own) } else { (own, other) };
        let mut changed: Option<[Option<Arc<Self>>; WARP]> = None;
        let mut is_small = (small.time, small.digits) == (time, digits);
        for (digit, child) in lanes(small.digits).zip(&small.children) {
            let kept = large.child(digit);
            let merged = kept.map_or_else(|| Arc::clone(child), |kept| Self::merged(kept, child));
            is_small &= Arc::ptr_eq(&merged, child);
            if !kept.is_some_and(|kept| Arc::ptr_eq(kept, &merged)) {
                changed.get_or_insert_default()[digit] = Some(merged);
            }
        }
        if changed.is_none() && large.time == time {
            return Arc::clone(large);
        }
        if is_small {
            return Arc::clone(small);
        }
        let mut changed = changed.unwrap_or_default();
        let child = |digit: usize| changed[digit].take().or_else(|| large.child(digit).cloned());
        Arc::new(Self {
            height: own.height,
            time,
            digits,
            children: lanes(digits).filter_map(child).collect(),
        })
    }
}

impl Clock {
    /// Returns the accesses before `time` of the block that has `thread`.
    pub(super) fn of_block(thread: Thread, time: Time) -> Self {
        Self::rooted(Node::leaf(2, time), thread)
    }

    /// Returns the accesses before `time` of some lanes of the warp that has `thread`.
    pub(super) fn of_lanes(thread: Thread, mask: Mask, time: Time) -> Self {
        match mask {
            Mask::MAX => Self::rooted(Node::leaf(1, time), thread),
            _ => Self::rooted(Node::above(Node::leaf(0, time), mask), thread),
        }
    }

    /// Adds the nodes above `node`, which has `thread` below it.
    fn rooted(mut node: Arc<Node>, thread: Thread) -> Self {
        while thread.0 >> (DIGIT_BITS * node.height) != 0 {
            let digit = digit(thread, node.height);
            node = Node::above(node, 1 << digit);
        }
        Self(Some(node))
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether both clocks are copies of one.
    #[inline]
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    #[inline]
    pub(super) fn merge(&mut self, other: &Self) {
        if let Some(other) = &other.0 {
            let merged = self.0.as_ref().map(|own| Node::merged(own, other));
            self.0 = merged.or_else(|| Some(Arc::clone(other)));
        }
    }

    /// Whether the clock holds the accesses that `thread` made at `time`.
    pub(super) fn holds(&self, thread: Thread, time: Time) -> bool {
        let root = self.0.as_ref().filter(|root| thread.0 >> (DIGIT_BITS * root.height) == 0);
        let below = |node: &&'_ Arc<Node>| Some(digit(thread, node.height.checked_sub(1)?));
        std::iter::successors(root, |node| node.child(below(node)?)).any(|node| time < node.time)
    }
}

fn digit(thread: Thread, position: u32) -> usize {
    (thread.0 >> (DIGIT_BITS * position)) as usize % WARP
}

#[cfg(test)]
mod tests {
    use super::{Clock, Thread};

    #[test]
    fn a_merged_clock_holds_exactly_what_its_parts_hold() {
        let mut clock = Clock::of_lanes(Thread::new(0, 0), 0b110, 5);
        clock.merge(&Clock::of_block(Thread::new(40_000, 77), 3));
        clock.merge(&Clock::of_lanes(Thread::new(40_000, 64), u32::MAX, 9));
        clock.merge(&Clock::of_lanes(Thread::new(0, 0), 0b100, 7));
        let end = |block, thread| (0..).find(|&it| !clock.holds(Thread::new(block, thread), it));
        let threads = [(0, 0), (0, 1), (0, 2), (0, 33), (1, 1), (40_000, 1023), (40_000, 95)];
        assert_eq!(threads.map(|(b, t)| end(b, t).unwrap()), [0, 5, 7, 0, 0, 3, 9]);
        assert_eq!(end(1 << 30, 1), Some(0));
    }
}
