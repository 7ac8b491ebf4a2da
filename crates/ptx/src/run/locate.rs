//! Resolving the addresses of an access, and reporting invalid accesses.

use std::iter::successors;

use super::fault::{Cause, Fault, Result, bytes};
use super::races::Action;
use super::turn::Turn;
use crate::checks::Check;
use crate::code::{Access, LOCAL_START, Operand};
use crate::lanes::{Lanes, Mask, first, for_lanes, for_runs, lanes, select};
use crate::regions::{Name, Region};
use crate::types::Space;

/// An address below this, with no known origin, is reported as an offset from a null pointer.
const NULL_PAGE: u64 = 1 << 16;

/// For each state space, the lanes that access it. Only a generic access can span several spaces.
#[derive(Clone, Copy, Default)]
pub(super) struct Spaces {
    pub(super) global: Mask,
    pub(super) shared: Mask,
    pub(super) local: Mask,
    pub(super) parameter: Mask,
    /// The lanes of `global` whose memory the launch may write. Only those can race.
    pub(super) writable: Mask,
    /// The lanes of `global` that read or update some bytes which have not been written.
    pub(super) unwritten: Mask,
}

/// One instruction's access.
#[derive(Clone, Copy)]
struct Request {
    base: Operand,
    size: u64,
    action: Action,
}

impl Turn<'_> {
    /// Checks that each lane's access is aligned and within what its pointer may touch. Leaves the
    /// host's address in `addresses` for global memory, and otherwise an index into the space. Global
    /// memory that is located for a write counts as written.
    #[inline]
    pub(super) fn locate(
        &mut self,
        access: &Access,
        base: Operand,
        action: Action,
        mask: Mask,
        addresses: &mut Lanes,
    ) -> Result<Spaces> {
        self.read(base, addresses);
        let mut spaces = split(access, mask, addresses);
        let request = Request { base, size: access.bytes(), action };
        if spaces.global != 0 {
            self.locate_global(request, &mut spaces, addresses)?;
            if let Some(recorder) = &mut self.recorder {
                recorder.note(access, action, spaces.global, addresses);
            }
        }
        if spaces.shared != 0 {
            self.locate_shared(request, spaces.shared, addresses)?;
        }
        if spaces.local | spaces.parameter != 0 {
            self.locate_private(request, spaces, addresses)?;
        }
        Ok(spaces)
    }

    #[inline]
    fn locate_global(
        &self,
        request: Request,
        spaces: &mut Spaces,
        addresses: &Lanes,
    ) -> Result<()> {
        let Request { base, size, action } = request;
        let mut rest = spaces.global;
        while rest != 0 {
            let lane = first(rest);
            let origin = self.origin(base, lane);
            let address = addresses[lane];
            let region =
                match self.launch.global().find(origin, address, size, action != Action::Read) {
                    Ok(region) if address & (size - 1) == 0 => region,
                    Ok(region) => {
                        return Err(self.refuse_global(request, lane, address, Some(region)));
                    }
                    Err(meant) => return Err(self.refuse_global(request, lane, address, meant)),
                };
            let alike = match self.common_origin(base) {
                Some(_) => rest,
                None => select(rest, |lane| self.origin(base, lane) == origin),
            };
            let found = within(alike, addresses, region.start, region.len, size);
            spaces.writable |= if region.is_writable { found } else { 0 };
            match &region.written {
                Some(written) if action == Action::Write => {
                    for_runs(found, addresses, size, |run| written.set(run, true));
                }
                Some(written) => {
                    spaces.unwritten |=
                        select(found, |lane| !written.has_all(addresses[lane], size));
                }
                None => {}
            }
            rest &= !found;
        }
        Ok(())
    }

    #[cold]
    fn refuse_global(
        &self,
        request: Request,
        lane: usize,
        address: u64,
        meant: Option<&Region>,
    ) -> Box<Fault> {
        let Request { size, action, .. } = request;
        let place = match meant {
            None if address < NULL_PAGE => format!("offset {address} of a null pointer"),
            None => format!("address {address:#x}, which is in no argument or variable"),
            Some(region) => {
                let why = match region {
                    Region { start: 0, .. } => "which is a null pointer".to_owned(),
                    _ if !region.holds(address, size) => format!("which has {}", bytes(region.len)),
                    _ if region.is_writable || action == Action::Read => misaligned(size),
                    Region { name: Name::Variable(_), .. } => "which is constant".to_owned(),
                    _ => "which was passed as `&` and is read-only".to_owned(),
                };
                format!(
                    "offset {} of {}, {why}",
                    address.wrapping_sub(region.start) as i64,
                    region.name
                )
            }
        };
        self.refuse(request, lane, address, &place)
    }

    #[cold]
    fn refuse(&self, request: Request, lane: usize, address: u64, place: &str) -> Box<Fault> {
        let is_aligned = address.is_multiple_of(request.size);
        let cause = if is_aligned { Cause::IllegalAddress } else { Cause::Misaligned };
        self.fault_of(cause, lane, format!("{} at {place}", request.action.describe(request.size)))
    }

    #[inline]
    fn locate_shared(&self, request: Request, mask: Mask, addresses: &mut Lanes) -> Result<()> {
        let mut rest = mask;
        while rest != 0 {
            let lane = first(rest);
            let address = addresses[first(rest)];
            let (start, indices) = self.shared.variable(address).unwrap_or_default();
            let found = within(rest, addresses, start, indices.len() as u64, request.size);
            let shift = (indices.start as u64).wrapping_sub(start);
            if found & 1 << lane == 0 {
                let place = match address.wrapping_sub(start).checked_add(request.size) {
                    Some(end) if end <= indices.len() as u64 => {
                        let place =
                            self.shared.describe_index(self.launch, address.wrapping_add(shift));
                        format!("{place}, {}", misaligned(request.size))
                    }
                    _ => self.shared.describe_address(self.launch, address),
                };
                return Err(self.refuse(request, lane, address, &place));
            }
            for_lanes(found, |lane| addresses[lane] = addresses[lane].wrapping_add(shift));
            rest &= !found;
        }
        Ok(())
    }

    fn locate_private(
        &self,
        request: Request,
        spaces: Spaces,
        addresses: &mut Lanes,
    ) -> Result<()> {
        for_lanes(spaces.local, |lane| addresses[lane] = addresses[lane].wrapping_sub(LOCAL_START));
        for (mask, len, name) in [
            (spaces.local, self.frame.local_end, "the thread's local memory"),
            (spaces.parameter, self.launch.parameter_bytes, "the parameter list"),
        ] {
            if let Some(lane) = lanes(mask & !within(mask, addresses, 0, len, request.size)).next()
            {
                let why = match addresses[lane].checked_add(request.size) {
                    Some(end) if end <= len => misaligned(request.size),
                    _ => format!("which has {}", bytes(len)),
                };
                let place = format!("offset {} of {name}, {why}", addresses[lane] as i64);
                return Err(self.refuse(request, lane, addresses[lane], &place));
            }
        }
        self.check_local_arrays(request, spaces.local, addresses)?;
        let (refused, why) = match request.action {
            Action::Update | Action::IdempotentUpdate if spaces.local != 0 => {
                (spaces.local, "local memory, which has no atomics")
            }
            Action::Update | Action::IdempotentUpdate | Action::Write => {
                (spaces.parameter, "the parameter list, which is constant")
            }
            Action::Read => return Ok(()),
        };
        lanes(refused).next().map_or(Ok(()), |lane| {
            let address = addresses[lane];
            Err(self.refuse(request, lane, address, &format!("offset {address} of {why}")))
        })
    }

    /// Checks that each lane's access stays within the local array that its pointer came from.
    fn check_local_arrays(&self, request: Request, mut rest: Mask, offsets: &Lanes) -> Result<()> {
        let Request { base, size, action } = request;
        while rest != 0 {
            let origin = self.origin(base, first(rest));
            let alike = select(rest, |lane| self.origin(base, lane) == origin);
            rest &= !alike;
            let arrays = &self.launch.kernel.module.decoded.local;
            let Some(array) = origin.local_array().and_then(|index| arrays.get(index)) else {
                continue;
            };
            let len = array.offsets.end - array.offsets.start;
            // A function that calls itself has one such array in each of its frames.
            let frames = successors(Some(&self.frame), |frame| Some(&frame.caller.as_ref()?.0));
            let owners = frames.filter(|frame| frame.function == array.function);
            let mut starts = owners.map(|frame| frame.local + array.offsets.start);
            let outside = starts
                .clone()
                .fold(alike, |mask, start| mask & !within(mask, offsets, start, len, size));
            if let Some((lane, start)) = lanes(outside).next().zip(starts.next()) {
                self.raise(Check::LocalArrays, lane, || {
                    let (action, offset) =
                        (action.describe(size), offsets[lane] as i64 - start as i64);
                    format!(
                        "{action} at offset {offset} of a local array, which has {}",
                        bytes(len)
                    )
                })?;
            }
        }
        Ok(())
    }
}

fn misaligned(size: u64) -> String {
    format!("which is misaligned: the address must be a multiple of {size}")
}

/// Adds the access's offset to each address, converts generic addresses to addresses within their
/// state spaces, and returns the lanes of each space.
#[inline]
fn split(access: &Access, mask: Mask, addresses: &mut Lanes) -> Spaces {
    // A shared, local or parameter address may be in a 32-bit register, whose upper bits are
    // unspecified.
    let is_wide = matches!(access.space, Space::Global | Space::Constant | Space::Generic);
    let kept = if is_wide { u64::MAX } else { u32::MAX.into() };
    if access.offset != 0 || !is_wide {
        addresses
            .iter_mut()
            .for_each(|address| *address = address.wrapping_add(access.offset) & kept);
    }
    let none = Spaces::default();
    match access.space {
        Space::Shared => Spaces { shared: mask, ..none },
        Space::Local => Spaces { local: mask, ..none },
        Space::Parameter => Spaces { parameter: mask, ..none },
        Space::Generic => {
            let [shared, local, parameter] = [Space::Shared, Space::Local, Space::Parameter]
                .map(|space| select(mask, |lane| addresses[lane] >> 48 == space.window() >> 48));
            let windowed = shared | local | parameter;
            for_lanes(windowed, |lane| addresses[lane] &= u64::MAX >> 16);
            Spaces { global: mask & !windowed, shared, local, parameter, ..none }
        }
        _ => Spaces { global: mask, ..none },
    }
}

/// Returns the lanes of `mask` whose access of `size` bytes is aligned, and lies within the `len`
/// bytes at `start`.
#[inline]
fn within(mask: Mask, addresses: &Lanes, start: u64, len: u64, size: u64) -> Mask {
    let Some(last) = len.checked_sub(size) else { return 0 };
    // Usually all lanes qualify, which a loop without comparisons can confirm faster.
    let mut signs = 0;
    let mut low_bits = 0;
    for_lanes(mask, |lane| {
        let offset = addresses[lane].wrapping_sub(start);
        signs |= offset | last.wrapping_sub(offset);
        low_bits |= addresses[lane];
    });
    if signs >> 63 == 0 && low_bits & (size - 1) == 0 {
        return mask;
    }
    select(mask, |it| addresses[it].wrapping_sub(start) <= last && addresses[it] & (size - 1) == 0)
}
