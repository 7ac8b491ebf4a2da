//! The state of an `mbarrier` object.

use super::races::View;

/// The limit on an object's count of arrivals, and on its count of bytes.
const MOST: i64 = (1 << 20) - 1;

/// A phase completes once it lacks neither arrivals nor bytes.
#[derive(Default)]
pub(super) struct BarrierObject {
    /// How many phases have completed.
    pub(super) phases: u64,
    /// How many of those a thread has waited for.
    pub(super) awaited: u64,
    /// The number of arrivals that each later phase needs.
    expected: i64,
    lacking_arrivals: i64,
    /// This is negative if a copy has finished before its bytes were expected.
    lacking_bytes: i64,
    /// What all arrivals so far knew.
    pub(super) arrived: View,
    /// What the arrivals of the completed phases knew.
    pub(super) completed: View,
}

/// The error says what is wrong, in words that follow a description of the object.
type Result<T> = std::result::Result<T, String>;

impl BarrierObject {
    pub(super) fn new(count: i64) -> Result<Self> {
        if !(1..=MOST).contains(&count) {
            return Err(format!("is for {count} arrivals, but must be for 1 to {MOST}"));
        }
        Ok(Self { expected: count, lacking_arrivals: count, ..Self::default() })
    }

    /// Returns the state before an arrival: the phase's parity, and the lacking arrivals in the upper half.
    pub(super) fn state(&self) -> u64 {
        (self.lacking_arrivals as u64) << 32 | self.phases & 1
    }

    /// Whether the latest phase that has this state's parity has completed.
    pub(super) fn has_completed(&self, state: u64) -> bool {
        state & 1 != self.phases & 1
    }

    /// Counts arrivals, and changes the number of lacking bytes.
    pub(super) fn update(&mut self, arrivals: i64, drops: bool, bytes: i64) -> Result<()> {
        if arrivals > self.lacking_arrivals {
            return Err(format!(
                "lacks {} arrivals in this phase, but gets {arrivals}",
                self.lacking_arrivals
            ));
        }
        self.lacking_arrivals -= arrivals;
        self.expected -= if drops { arrivals } else { 0 };
        self.lacking_bytes += bytes;
        if self.lacking_bytes.abs() > MOST {
            return Err(format!(
                "counts {} bytes, but can count only {MOST}",
                self.lacking_bytes.abs()
            ));
        }
        if (arrivals, bytes) != (0, 0) && (self.lacking_arrivals, self.lacking_bytes) == (0, 0) {
            self.phases += 1;
            self.lacking_arrivals = self.expected;
            self.completed = self.arrived.clone();
        }
        Ok(())
    }
}
