//! Copies to and from a module's variables.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::backend::{ElementType, LoadedModule, Memory, Region, Work};
use crate::capture;
use crate::completion::Completion;
use crate::current::in_callers_context;
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::device::uses::Access;
use crate::device::variables::{Role, VariableWrites};
use crate::element::Element;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Readable, View, Writable};

#[derive(Clone)]
pub(super) enum Storage {
    InImage {
        tracker: Arc<VariableTracker>,
        value: Arc<Allocation>,
        address: u64,
        bytes: usize,
    },
    /// A separate allocation, as on the CPU device. Only the launches that use the variable list
    /// that allocation among their uses.
    Own(Arc<Allocation>),
}

/// The variables that a kernel's launches use.
pub(super) enum UsedVariables {
    InImage(Arc<VariableTracker>),
    Own(Vec<(Arc<Allocation>, Access)>),
}

impl UsedVariables {
    pub(super) fn accesses(&self) -> SmallVec<[(Arc<Allocation>, Access); 4]> {
        match self {
            Self::Own(variables) => variables.iter().cloned().collect(),
            Self::InImage(tracker) => {
                let both = [&tracker.order, &tracker.launches].into_iter();
                both.map(|allocation| (Arc::clone(allocation), Access::Read)).collect()
            }
        }
    }
}

/// Placeholder allocations, without memory, that track the uses of all of an image's variables.
/// They are needed because it is unknown which variables a kernel uses.
pub(super) struct VariableTracker {
    /// Launches count as reads of this allocation, and copies as writes. So a copy never overlaps a
    /// launch, but launches may overlap each other. The allocation keeps the image loaded, and does
    /// not propagate faults.
    order: Arc<Allocation>,
    /// Each launch uses this allocation, which records the launch in `writes`.
    launches: Arc<Allocation>,
    /// One allocation for each variable, keyed by the variable's address. Each copy uses its
    /// variable's allocation, which records the copy in `writes`.
    values: Mutex<BTreeMap<u64, Arc<Allocation>>>,
    writes: Arc<Mutex<VariableWrites>>,
    /// Whether the back end has listed the variables that kernels can write.
    is_listed: bool,
}

impl VariableTracker {
    /// `writable` is the result of [`Variables::writable`](crate::backend::Variables::writable).
    pub(super) fn new(
        device: &Device,
        image: Arc<dyn LoadedModule>,
        writable: Option<Vec<u64>>,
    ) -> Arc<Self> {
        let writes = Arc::new(Mutex::new(VariableWrites::new(writable.as_deref().unwrap_or(&[]))));
        Arc::new(Self {
            order: Allocation::for_order(device, Memory::new(0, image)),
            launches: Allocation::for_faults(device, &writes, Role::Launches),
            values: Mutex::default(),
            writes,
            is_listed: writable.is_some(),
        })
    }

    pub(super) fn storage(self: &Arc<Self>, addresses: Range<u64>) -> Storage {
        let address = addresses.start;
        let bytes = addresses.end.saturating_sub(addresses.start);
        self.writes.lock().look_up(address, !self.is_listed);
        let new =
            || Allocation::for_faults(&self.order.device, &self.writes, Role::Variable(address));
        let value = Arc::clone(self.values.lock().entry(address).or_insert_with(new));
        Storage::InImage { tracker: Arc::clone(self), value, address, bytes: bytes as usize }
    }
}

/// A `__device__` or `__constant__` variable of a [`Module`](crate::Module), as elements of `T`.
///
/// This is a cheap handle. Each copy goes to the current stream of the module's device. The copy
/// runs after the earlier launches and copies that could race with it, on any stream, and before
/// the later ones.
#[derive(Clone)]
pub struct Variable<T> {
    name: Arc<str>,
    storage: Storage,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> Variable<T> {
    pub(super) fn new(name: &str, storage: Storage) -> Result<Self> {
        let this = Self { name: name.into(), storage, element: PhantomData };
        match this.region().len {
            bytes if bytes.is_multiple_of(size_of::<T>()) => Ok(this),
            bytes => Err(Error::VariableSize {
                name: name.to_owned(),
                bytes,
                element_size: size_of::<T>(),
            }),
        }
    }

    /// The number of elements, which is 1 for a scalar.
    pub fn len(&self) -> usize {
        self.region().len / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Queues a copy from a buffer, a pinned buffer or a view. A graph can capture it.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`], or [`Error::DeviceMismatch`] for memory of another device.
    pub fn copy_from(&self, from: &impl Readable<Element = T>) -> Result<Completion> {
        let from = self.check(from.as_view())?;
        let work = Work::Copy { to: self.region(), from: from.region().as_bytes() };
        let uses = self.uses(Use::overwrite, from.read());
        // SAFETY: the operands agree, and the allocation's lock gives the exclusive access that a
        // mutable borrow would.
        unsafe { self.device().current_stream().submit(&work, &uses) }
    }

    /// Queues a copy to a buffer, a pinned buffer or a view. A graph can capture it.
    ///
    /// # Errors
    ///
    /// The same as for [`copy_from`](Self::copy_from).
    pub fn copy_to(&self, to: &mut impl Writable<Element = T>) -> Result<Completion> {
        let to = to.as_view_mut();
        self.check(to.as_view())?;
        let work = Work::Copy { to: to.region().as_bytes(), from: self.region() };
        // SAFETY: the operands agree, and the target is borrowed mutably.
        unsafe { self.device().current_stream().submit(&work, &self.uses(Use::read, to.write())) }
    }

    /// Copies from ordinary memory. The future is ready once the copy is queued, so later launches
    /// see the values.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`].
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped or leaked, the variable is unchanged.
    pub fn copy_from_slice(&self, from: &[T]) -> impl Future<Output = Result<()>> {
        in_callers_context(async move {
            self.check_len(from.len())?;
            let mut staged = self.staging()?;
            staged.copy_from_slice(from).await?;
            self.copy_from(&staged).map(drop)
        })
    }

    /// Copies the elements to ordinary memory.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped or leaked, the copy is discarded.
    pub fn to_vec(&self) -> impl Future<Output = Result<Vec<T>>> {
        in_callers_context(async move {
            self.device().current_stream().ready().await?;
            let mut staged = self.staging()?;
            self.copy_to(&mut staged)?;
            staged.to_vec().await
        })
    }

    /// Allocates a device buffer to copy through. Ordinary memory is copied in chunks, so with a
    /// direct copy a launch could run between two chunks.
    fn staging(&self) -> Result<Buffer<T>> {
        capture::refuse("capture a copy to or from ordinary memory")?;
        Buffer::uninitialized(&self.device().current_stream(), self.len())
    }

    fn check<'a>(&self, other: View<'a, T>) -> Result<View<'a, T>> {
        self.check_len(other.len())?;
        self.device()
            .check_same(other.device(), format_args!("the buffer for variable {:?}", self.name))
            .map(|()| other)
    }

    fn check_len(&self, len: usize) -> Result<()> {
        Error::check_len(&format!("the memory for variable {:?}", self.name), self.len(), len)
    }

    /// Returns the uses of a copy. `access` makes the use of the variable, and `other` is the use
    /// of the copy's other operand.
    fn uses<'a>(
        &'a self,
        access: fn(&'a Arc<Allocation>) -> Use<'a>,
        other: Use<'a>,
    ) -> SmallVec<[Use<'a>; 3]> {
        let order = match &self.storage {
            Storage::InImage { tracker, .. } => Some(Use::update(&tracker.order)),
            Storage::Own(_) => None,
        };
        [Some(access(self.allocation())), order, Some(other)].into_iter().flatten().collect()
    }

    fn allocation(&self) -> &Arc<Allocation> {
        let (Storage::InImage { value: allocation, .. } | Storage::Own(allocation)) = &self.storage;
        allocation
    }

    fn device(&self) -> &Device {
        &self.allocation().device
    }

    /// A variable need not be aligned for `T`, so it is copied as bytes.
    fn region(&self) -> Region {
        match self.storage {
            Storage::InImage { address, bytes, .. } => Region::new(address, bytes, ElementType::U8),
            Storage::Own(ref allocation) => allocation.region(ElementType::U8, 0, allocation.bytes),
        }
    }
}

impl<T: Element> fmt::Debug for Variable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Variable<{}>({:?}, {} on {})", T::TYPE, self.name, self.len(), self.device())
    }
}
