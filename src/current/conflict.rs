//! Finds live guards that disagree and belong to concurrent branches of one task.
//!
//! Such guards cannot be told from nested guards, except in two cases:
//!
//! - The same instruction created both guards at the same stack depth. An instruction can nest
//!   guards only through recursion, which creates the inner guard deeper in the stack.
//! - One of the crate's futures suspended under the older guard and resumed under the newer one.

use rustc_hash::FxHashMap;

use super::choice::{ConflictSites, Entry, Origin};

#[derive(Clone, Copy)]
pub(super) struct Conflict {
    pub(super) sites: ConflictSites,
    /// The entries from this index on are inside an `in_scope` closure that began after both
    /// guards. No other branch can have run since then, so those entries are not ambiguous.
    pub(super) trusted_from: usize,
}

/// Splits `entries` into the entries of each live guard.
pub(super) fn guards(entries: &[Entry]) -> impl DoubleEndedIterator<Item = &[Entry]> {
    entries.chunk_by(|a, b| a.owner == b.owner).filter(|guard| guard[0].site().is_some())
}

pub(super) fn disagree(a: &[Entry], b: &[Entry]) -> bool {
    !a.iter().map(|entry| &entry.choice).eq(b.iter().map(|entry| &entry.choice))
}

/// Returns the innermost conflict among `entries`.
#[cold]
pub(super) fn find(entries: &[Entry]) -> Option<Conflict> {
    let after = |owner: u64| entries.partition_point(|entry| entry.owner <= owner);
    let mut newer_by_site = FxHashMap::default();
    guards(entries).rev().find_map(|older| {
        let Origin::Guard { site, last_concurrent_guard } = older[0].origin else { return None };
        let number = older[0].owner;
        let same_site = newer_by_site.insert(site, older);
        let seen_on_resuming =
            guards(&entries[after(number)..after(last_concurrent_guard.max(number))]).rev();
        let newer = seen_on_resuming.chain(same_site).find(|newer| disagree(older, newer))?;

        let start = after(newer[0].owner);
        let is_closure =
            |entry: &Entry| matches!(entry.origin, Origin::Enclosing) && !entry.is_dropped();
        let closure = entries[start..].iter().position(is_closure);
        Some(Conflict {
            sites: [site.line, newer[0].site()?.line],
            trusted_from: closure.map_or(entries.len(), |offset| start + offset),
        })
    })
}
