//! Shuffles, votes and the other operations among a warp's lanes.
//!
//! The lanes of a mask may reach an operation at different instructions. The operation completes
//! once all the mask's lanes that have not exited are waiting for the same kind of operation, with the same mask.

use super::fault::Result;
use super::paths::{Path, State};
use super::registers::Value;
use super::suspects::Reason;
use super::turn::Turn;
use crate::checks::Check;
use crate::code::{Collective, Operand, Reduction, Shuffle};
use crate::lanes::{Lanes, Mask, WARP, first, lanes, select};
use crate::types::Type;

/// The lanes that wait for one kind of operation, and their operands.
#[derive(Default)]
struct Participants {
    present: Mask,
    members: [Mask; WARP],
    values: [Value; WARP],
    /// A shuffle's lane operand, and its clamp and segment operand.
    selectors: [Lanes; 2],
}

impl Turn<'_> {
    /// Checks that each lane of `present` is in the mask that it gives.
    pub(super) fn check_masks(&self, mask: Operand, present: Mask) -> Result<()> {
        let of = |lane| self.value(mask, lane).bits as Mask;
        lanes(present).find(|&lane| of(lane) & 1 << lane == 0).map_or(Ok(()), |lane| {
            self.raise(Check::WarpMasks, lane, || {
                format!("lane {lane} is not in its own mask, {:#010x}", of(lane))
            })
        })
    }

    /// Completes every operation whose lanes have all arrived.
    pub(super) fn complete_collectives(&mut self) {
        let mut seen = 0;
        while let Some((kind, lanes)) = self.warp.paths.0.iter().find_map(|path| match path.state {
            State::Collective(kind) if path.lanes & !seen != 0 => Some((kind, path.lanes)),
            _ => None,
        }) {
            seen |= lanes | self.complete(kind);
        }
    }

    /// Completes the operations of this kind whose lanes have all arrived. Returns all the lanes
    /// that were waiting for this kind.
    fn complete(&mut self, kind: Collective) -> Mask {
        let is_waiting = |path: &mut Path| path.state == State::Collective(kind);
        let waiting = Vec::from_iter(self.warp.paths.0.extract_if(.., is_waiting));
        let mut meeting = Participants::default();
        waiting.iter().for_each(|path| self.join(path, &mut meeting));
        let leaders = select(meeting.present, |lane| {
            let members = meeting.members[lane];
            first(members) == lane && lanes(members).all(|other| meeting.members[other] == members)
        });
        let ready = lanes(leaders).fold(0, |all, lane| all | meeting.members[lane]);
        self.order_lanes(kind, &meeting, ready);
        for path in waiting {
            self.enter(&path);
            let outputs = &self.launch.code()[path.at].outputs;
            for lane in lanes(if outputs.is_empty() { 0 } else { path.lanes & ready }) {
                let (mut result, flag) = meeting.result(kind, lane);
                if let Some(source) = meeting.absent_source(kind, lane) {
                    let has_exited = self.warp.live & 1 << source == 0;
                    result.suspect =
                        self.suspect(lane, Reason::AbsentLane { lane: source, has_exited });
                }
                let flag = Value { bits: flag.into(), ..Value::default() };
                for (&output, value) in outputs.iter().zip([result, flag]) {
                    let register = self.register(output);
                    self.warp.registers.set(register, lane, value);
                }
            }
            self.warp.paths.push(path.part(path.lanes & ready, path.at + 1));
            self.warp.paths.push(Path { lanes: path.lanes & !ready, ..path });
        }
        meeting.present
    }

    /// Tells the race detection which groups of lanes have completed an operation together.
    fn order_lanes(&mut self, kind: Collective, meeting: &Participants, mut ready: Mask) {
        while ready != 0 {
            let members = meeting.members[first(ready)];
            ready &= !members;
            let group = if members == self.warp.live { Mask::MAX } else { members };
            match kind {
                Collective::Sync => self.order.synchronize_lanes(self.warp.index, group),
                _ => self.order.meet(self.warp.index, group),
            }
        }
    }

    fn join(&mut self, path: &Path, meeting: &mut Participants) {
        self.enter(path);
        let inputs = &self.launch.code()[path.at].inputs;
        meeting.present |= path.lanes;
        for lane in lanes(path.lanes) {
            let members = self.value(inputs[0], lane).bits as Mask;
            // A lane that is missing from its own mask has been reported, and waits for nobody.
            meeting.members[lane] =
                if members & 1 << lane == 0 { 1 << lane } else { members & self.warp.live };
            if let Some(&input) = inputs.get(1) {
                meeting.values[lane] = self.value(input, lane);
            }
            for (selectors, &input) in meeting.selectors.iter_mut().zip(inputs.iter().skip(2)) {
                selectors[lane] = self.value(input, lane).bits;
            }
        }
    }
}

impl Participants {
    /// Returns the result for one lane, and the predicate that some operations have as a second
    /// result.
    fn result(&self, kind: Collective, lane: usize) -> (Value, bool) {
        let members = self.members[lane];
        let of = |lane: usize| self.values[lane].bits;
        let votes = || select(members, |it| of(it) & 1 != 0);
        let equal = |ty: Type| select(members, |it| ty.truncate(of(it) ^ of(lane)) == 0);
        let (bits, flag) = match kind {
            Collective::Shuffle(shuffle) => {
                let source = self.source(shuffle, lane);
                return (self.values[source.unwrap_or(lane)], source.is_some());
            }
            Collective::Sync => (0, false),
            Collective::All => ((votes() == members).into(), false),
            Collective::Any => ((votes() != 0).into(), false),
            Collective::Uniform => ([0, members].contains(&votes()).into(), false),
            Collective::Ballot => (votes().into(), false),
            Collective::MatchAny(ty) => (equal(ty).into(), false),
            Collective::MatchAll(ty) if equal(ty) == members => (members.into(), true),
            Collective::MatchAll(_) => (0, false),
            Collective::Reduce(reduction, ty) => {
                let all = lanes(members).map(|it| ty.integer(of(it)));
                (all.reduce(|a, b| reduce(reduction, a, b)).unwrap_or(0) as u64, false)
            }
            Collective::Elect => (first(members) as u64, first(members) == lane),
        };
        let suspect = lanes(members).find_map(|it| self.values[it].suspect);
        (Value { bits, suspect, ..Value::default() }, flag)
    }

    /// Returns the lane that a shuffle reads, if that lane takes no part. Its value is then undefined.
    fn absent_source(&self, kind: Collective, lane: usize) -> Option<usize> {
        let Collective::Shuffle(shuffle) = kind else { return None };
        self.source(shuffle, lane).filter(|source| self.members[lane] & 1 << source == 0)
    }

    /// Returns the lane that a shuffle reads, or `None` if that lane is out of range.
    fn source(&self, shuffle: Shuffle, lane: usize) -> Option<usize> {
        let [selector, bounds] = [0, 1].map(|index| self.selectors[index][lane] as i32);
        let lane = lane as i32;
        let selector = selector & 31;
        let segment = bounds >> 8 & 31;
        let limit = lane & segment | bounds & 31 & !segment;
        let source = match shuffle {
            Shuffle::Up => lane - selector,
            Shuffle::Down => lane + selector,
            Shuffle::Butterfly => lane ^ selector,
            Shuffle::Index => lane & segment | selector & !segment,
        };
        let is_valid = if shuffle == Shuffle::Up { source >= limit } else { source <= limit };
        is_valid.then_some(source as usize)
    }
}

fn reduce(reduction: Reduction, a: i128, b: i128) -> i128 {
    match reduction {
        Reduction::Add => a + b,
        Reduction::Min => a.min(b),
        Reduction::Max => a.max(b),
        Reduction::And => a & b,
        Reduction::Or => a | b,
        Reduction::Xor => a ^ b,
    }
}
