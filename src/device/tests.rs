//! The tests of `uses.rs`. They are in a separate file because the loom models include `uses.rs`.

use std::sync::Arc;

use smallvec::SmallVec;

use super::uses::{Access, Uses};
use crate::completion::{Place, Reporting, Timeline};
use crate::error::Error;

#[test]
fn failed_work_does_not_pile_up() {
    for access in [Access::Read, Access::Overwrite { start: 1, end: 2 }] {
        let mut uses = Uses::new(4, SmallVec::new());
        for _ in 0..100 {
            let timeline = Timeline::new(Reporting::Pushed, Arc::default());
            uses.note(&Place::new(Arc::clone(&timeline), 1), access);
            timeline.lose(Error::NotReady);
        }
        assert_eq!(uses.reads.places().len() + uses.earlier_writes.len(), 1);
    }
}
