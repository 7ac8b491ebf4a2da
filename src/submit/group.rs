//! Submissions to several streams at once, for work that one call queues on all of them.

use super::{Submission, lock_graph_memory, record};
use crate::completion::{Label, Place};
use crate::device::allocation::Use;
use crate::device::stream_state::StreamState;
use crate::error::Result;

/// One stream of a group, and the memory that the work uses on that stream.
pub(crate) struct Member<'a> {
    pub(crate) stream: &'a StreamState,
    pub(crate) uses: Vec<Use<'a>>,
}

struct Group<'a>(Vec<Submission<'a>>);

impl Drop for Group<'_> {
    fn drop(&mut self) {
        // Unlock every stream first. Dropping a submission may run a `tracing` subscriber, which
        // may submit to another of these streams.
        self.0.iter_mut().for_each(Submission::unlock);
    }
}

/// Like [`Submission::run`], for several streams. Every stream waits for its hazards before `queue`
/// is called, and is marked afterwards. Returns a place for each distinct stream.
pub(crate) fn run_group<'a>(
    mut members: Vec<Member<'a>>,
    label: &Label,
    queue: impl FnOnce() -> Result<()>,
) -> Result<Vec<(&'a StreamState, Place)>> {
    // The streams are locked in the order of their ids, so that two groups cannot deadlock.
    members.sort_by_key(|member| member.stream.id);
    members.dedup_by(|later, first| {
        let is_same = later.stream.id == first.stream.id;
        if is_same {
            first.uses.append(&mut later.uses);
        }
        is_same
    });
    members.iter().try_for_each(|member| member.stream.device.check())?;
    let all_uses = Vec::from_iter(members.iter().flat_map(|member| &member.uses).copied());
    let _graph_locks = lock_graph_memory(&all_uses)?;
    let mut group = Group(
        members.iter().map(|member| Submission::lock(member.stream, label.clone())).collect(),
    );
    for (submission, Member { stream, uses }) in group.0.iter_mut().zip(&members) {
        stream.begin()?;
        submission.order(uses)?;
        submission.observe();
    }
    queue()?;
    let finish = |(submission, member): (&mut Submission<'_>, &Member<'a>)| {
        submission.mark();
        record(&submission.place(), &member.uses, true);
        (member.stream, submission.place())
    };
    Ok(group.0.iter_mut().zip(&members).map(finish).collect())
}
