//! Resolving the addresses of an access, and reporting invalid accesses.

use super::fault::{Cause, Fault, Result, bytes};
use super::turn::Turn;
use crate::code::{Access, LOCAL_START, Operand};
use crate::lanes::{Lanes, Mask, first, for_lanes, lanes, select};
use crate::regions::{Name, Region};
use crate::types::Space;

/// An address below this, with no known origin, is reported as an offset from a null pointer.
const NULL_PAGE: u64 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccessKind {
    Read,
    Write,
    Update,
}

impl AccessKind {
    pub(super) fn describe(self, size: u64) -> String {
        let noun = match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Update => "atomic update",
        };
        format!("{noun} of {}", bytes(size))
    }
}

/// For each state space, the lanes that access it. Only a generic access can span several spaces.
#[derive(Clone, Copy, Default)]
pub(super) struct Spaces {
    pub(super) global: Mask,
    pub(super) shared: Mask,
    pub(super) local: Mask,
    pub(super) parameter: Mask,
}

/// One instruction's access.
#[derive(Clone, Copy)]
struct Request {
    base: Operand,
    size: u64,
    touch: AccessKind,
}

impl Turn<'_> {
    /// Checks that each lane's access is aligned and within what its pointer may touch. Leaves the
    /// host's address in `addresses` for global memory, and otherwise an index into the space.
    #[inline]
    pub(super) fn locate(
        &mut self,
        access: &Access,
        base: Operand,
        touch: AccessKind,
        mask: Mask,
        addresses: &mut Lanes,
    ) -> Result<Spaces> {
        self.read(base, addresses);
        let spaces = split(access, mask, addresses);
        let request = Request { base, size: access.bytes(), touch };
        if spaces.global != 0 {
            self.locate_global(request, spaces.global, addresses)?;
            if let Some(recorder) = &mut self.recorder {
                recorder.note(access, touch, spaces.global, addresses);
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
    fn locate_global(&self, request: Request, mask: Mask, addresses: &Lanes) -> Result<()> {
        let Request { base, size, touch } = request;
        let mut rest = mask;
        while rest != 0 {
            let lane = first(rest);
            let origin = self.origin(base, lane);
            let address = addresses[lane];
            let region =
                match self.launch.global().find(origin, address, size, touch != AccessKind::Read) {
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
            rest &= !within(alike, addresses, region.start, region.len, size);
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
        let Request { size, touch, .. } = request;
        let place = match meant {
            None if address < NULL_PAGE => format!("offset {address} of a null pointer"),
            None => format!("address {address:#x}, which is in no argument or variable"),
            Some(region) => {
                let why = match region {
                    Region { start: 0, .. } => "which is a null pointer".to_owned(),
                    _ if !region.holds(address, size) => format!("which has {}", bytes(region.len)),
                    _ if region.is_writable || touch == AccessKind::Read => misaligned(size),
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
        self.fault_of(cause, lane, format!("{} at {place}", request.touch.describe(request.size)))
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
        let (refused, why) = match request.touch {
            AccessKind::Update if spaces.local != 0 => {
                (spaces.local, "local memory, which has no atomics")
            }
            AccessKind::Update | AccessKind::Write => {
                (spaces.parameter, "the parameter list, which is constant")
            }
            AccessKind::Read => return Ok(()),
        };
        lanes(refused).next().map_or(Ok(()), |lane| {
            let address = addresses[lane];
            Err(self.refuse(request, lane, address, &format!("offset {address} of {why}")))
        })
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
    addresses.iter_mut().for_each(|address| *address = address.wrapping_add(access.offset) & kept);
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
            Spaces { global: mask & !windowed, shared, local, parameter }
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
