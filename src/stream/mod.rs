//! Streams: queues of work that runs in order.

mod builder;
mod capture;
#[cfg(feature = "programs")]
mod forks;
mod pool;
mod room;

use std::any::{Any, type_name_of_val};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock, Weak};

pub use builder::StreamBuilder;
#[cfg(feature = "programs")]
pub(crate) use forks::Forks;
pub use pool::{StreamLease, StreamPool};

use crate::backend::{HostFn, Priority, Work};
use crate::completion::{self, Completion, CostKey, Label, Place, WaitMode};
use crate::device::Device;
use crate::device::allocation::Use;
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result, catch_panic};
use crate::submit::{self, Reason, Submission};
use crate::util::{fork, offload};

/// A queue of work that runs in order, and concurrently with other streams.
///
/// This is a cheap handle. Work goes on after the last handle is dropped, and the stream then
/// rejoins its device's pool. Awaiting a stream awaits [`completed`](Self::completed).
///
/// ```
/// # use gpu_futures::{Device, Result, Stream};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let device = Device::best()?;
/// let (a, b) = (Stream::new(&device)?, Stream::new(&device)?);
/// a.launch_host(|| println!("first"))?;
/// b.wait_stream(&a)?;
/// b.launch_host(|| println!("second"))?;
/// b.await
/// # }
/// ```
#[derive(Clone)]
pub struct Stream(Handle);

#[derive(Clone)]
enum Handle {
    /// The device owns its default stream's state, so that state cannot own the device.
    Default(Device),
    Created(Arc<Created>),
}

struct Created {
    device: Device,
    state: Arc<StreamState>,
    /// The lease that this handle came from, if any. The reference is weak, so that a clone of the
    /// handle does not prolong the lease.
    lease: Option<Weak<dyn Any + Send + Sync>>,
    /// Whether this stream is a fork. The root stream then owns `state`, and keeps it until the
    /// fork's work has passed.
    is_fork: bool,
}

/// Keeps a leased stream out of its pool.
pub(crate) type LeaseHandle = Arc<dyn Any + Send + Sync>;

impl Drop for Created {
    fn drop(&mut self) {
        if !self.is_fork {
            self.state.drain(self.device.clone());
        }
    }
}

impl Device {
    /// The stream that is current on this device unless a scope, guard or setter chooses another.
    ///
    /// On CUDA, this is the null stream. Streams that this crate creates do not synchronize with it
    /// implicitly.
    pub fn default_stream(&self) -> Stream {
        Stream(Handle::Default(self.clone()))
    }

    /// The end of the work queued so far on all of this device's streams that the crate knows,
    /// dropped ones included.
    pub fn completed(&self) -> Completion {
        if let Err(error) = fork::check() {
            return Completion::ready(Err(error));
        }
        let end = |stream: &Arc<StreamState>| {
            let end = completed(stream);
            if !stream.ends_at_last_mark() {
                // `completed` marked a new place. Keep the stream alive until that place has
                // passed, even if its last handle has been dropped.
                stream.drain(());
            }
            end
        };
        Completion::all(StreamState::all(&self.inner().state).iter().map(end))
    }

    /// Whether the work queued so far has finished. See [`Completion::query`].
    pub fn query(&self) -> Result<bool> {
        self.completed().query()
    }

    /// Blocks until the work queued so far has finished. See [`Completion::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        self.completed().synchronize()
    }
}

fn completed(stream: &StreamState) -> Completion {
    match submit::end(stream) {
        Ok(end) => Completion::through(end, stream.settings.mode),
        Err(error) => Completion::ready(Err(error)),
    }
}

impl Stream {
    pub(crate) fn from_state(device: &Device, state: Arc<StreamState>) -> Self {
        Self(Handle::Created(Arc::new(Created {
            device: device.clone(),
            state,
            lease: None,
            is_fork: false,
        })))
    }

    /// Returns a stream that fails every use with `error`.
    #[cold]
    pub(crate) fn refusing(device: &Device, error: Error) -> Self {
        Self::from_state(device, StreamState::refusing(&device.inner().state, error))
    }

    /// Returns a handle of the same stream, whose scopes and guards prolong `lease`.
    pub(crate) fn under_lease(&self, lease: &LeaseHandle) -> Self {
        let device = self.device().clone();
        let state = Arc::clone(self.state());
        let lease = Some(Arc::downgrade(lease));
        Self(Handle::Created(Arc::new(Created { device, state, lease, is_fork: false })))
    }

    /// The lease that this handle came from, unless that lease has ended.
    #[inline]
    pub(crate) fn lease(&self) -> Option<LeaseHandle> {
        match &self.0 {
            Handle::Default(_) => None,
            Handle::Created(created) => created.lease.as_ref()?.upgrade(),
        }
    }

    pub(crate) fn state(&self) -> &Arc<StreamState> {
        match &self.0 {
            Handle::Default(device) => &device.inner().default_stream,
            Handle::Created(created) => &created.state,
        }
    }

    /// Queues `work`, or records it if this thread is capturing.
    ///
    /// # Safety
    ///
    /// The conditions of [`submit::submit`] must hold.
    #[inline]
    pub(crate) unsafe fn submit(&self, work: &Work<'_>, uses: &[Use<'_>]) -> Result<Completion> {
        // SAFETY: the caller's promise.
        unsafe { submit::submit(self.state(), work, uses) }
            .map(|place| self.state().completion(place))
    }

    /// Queues `works` as one submission called `name`, whose time grows with `bytes`.
    ///
    /// # Safety
    ///
    /// The conditions of [`submit::submit_all`] must hold.
    pub(crate) unsafe fn submit_all(
        &self,
        name: &'static str,
        bytes: usize,
        works: &[Work<'_>],
        uses: &[Use<'_>],
    ) -> Result<Completion> {
        let label = Label::new(name, CostKey::sized((name, works.len()), bytes));
        // SAFETY: the caller's promise.
        unsafe { submit::submit_all(self.state(), label, works.iter(), uses) }
            .map(|place| self.state().completion(place))
    }

    /// The stream's device.
    pub fn device(&self) -> &Device {
        match &self.0 {
            Handle::Default(device) => device,
            Handle::Created(created) => &created.device,
        }
    }

    /// The priority that the stream was built with.
    pub fn priority(&self) -> Priority {
        self.state().settings.priority
    }

    /// How tasks wait for this stream's work.
    pub fn wait_mode(&self) -> WaitMode {
        self.state().settings.mode
    }

    /// The end of the work queued before this call. The completion does not wait for later work.
    pub fn completed(&self) -> Completion {
        completed(self.state())
    }

    /// Whether the work queued so far has finished. See [`Completion::query`].
    pub fn query(&self) -> Result<bool> {
        self.completed().query()
    }

    /// Blocks until the work queued so far has finished. See [`Completion::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        self.completed().synchronize()
    }

    /// Makes later work on this stream wait for the work queued on `other` so far. The caller
    /// does not wait, and `other` may be on any device.
    ///
    /// If that work fails, this stream faults too.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        self.wait_place(&submit::end(other.state())?)
    }

    pub(crate) fn wait_place(&self, place: &Place) -> Result<()> {
        let state = self.state();
        crate::capture::wait(state, place)
            .unwrap_or_else(|| Submission::begin(state)?.wait(place, Reason::Wait))
    }

    /// Lets work that is queued from now on run, even if earlier work has failed or fails later.
    /// The caller does not wait.
    ///
    /// Earlier completions stay failed. Reading a buffer that the failed work should have written
    /// also keeps failing, until the whole buffer is overwritten.
    ///
    /// ```
    /// # use gpu_futures::{Buffer, Device, Result, testing};
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let stream = Device::open("cpu")?.default_stream();
    /// let _guard = stream.enter();
    /// testing::fault(&stream)?;
    /// let mut buffer = Buffer::full(2, 1)?;
    /// assert!(stream.completed().await.is_err());
    ///
    /// stream.clear_fault()?;
    /// buffer.fill(2)?;
    /// assert_eq!(buffer.to_vec().await?, [2, 2]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::DeviceLost`], or a fault that the stream's back end cannot recover from.
    pub fn clear_fault(&self) -> Result<()> {
        submit::clear_fault(self.state())
    }

    /// Fails the work that has not finished yet with [`Error::Fault`], whose message includes
    /// `reason`. The stream stays faulted until [`clear_fault`](Self::clear_fault).
    ///
    /// Call this before you abort another library's work, such as an NCCL collective. Aborted work
    /// ends without an error, so its waiters and readers would otherwise treat its output as valid.
    ///
    /// The fault spreads to dependent work like any other fault. This call does not block, and it
    /// stops nothing that the device is running, so the work's memory is still released only when
    /// that work has ended.
    ///
    /// ```
    /// # use gpu_futures::{Buffer, Device, Result, Stream, testing::Gate};
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let stream = Stream::new(&Device::best()?)?;
    /// let _stuck = Gate::hold(&stream)?;
    /// let filled = Buffer::<u8>::zeros(1).and_then(|mut it| stream.in_scope(|| it.fill(1)))?;
    /// stream.fail_pending("the peer has died");
    /// assert!(filled.await.unwrap_err().to_string().contains("the peer has died"));
    /// # Ok(()) }
    /// ```
    pub fn fail_pending(&self, reason: impl fmt::Display) {
        if fork::is_child() {
            return;
        }
        let state = self.state();
        // Query first, so that finished work counts as a success even if nobody has waited for it.
        state.last().try_refresh();
        let error = Error::Fault { message: format!("`fail_pending` was called: {reason}") };
        state.timeline.fail_pending(completion::with_stream_name(&state.timeline, error));
        state.spread_faults();
    }

    /// Runs `function` in stream order on a helper thread. Later work waits for the function.
    ///
    /// If this is called inside a tokio runtime, `function` runs inside that runtime too, as it would
    /// under `spawn_blocking`. So it can call `tokio::spawn`.
    ///
    /// `function` may block, but once 256 host functions are blocked, other host functions and CPU
    /// streams wait. On CUDA, `function` should not call into its own device or wait for another
    /// stream of that device: a full queue, a kernel load or a shared hardware queue would then
    /// wait for this stream and deadlock. If the stream has faulted, `function` is dropped without
    /// being called.
    ///
    /// # Errors
    ///
    /// If `function` panics, the returned completion fails with [`Error::HostPanic`]. The stream
    /// and its later work do not fail.
    pub fn launch_host(&self, function: impl FnOnce() + Send + 'static) -> Result<Completion> {
        let label = Label::new("host function", CostKey::of(type_name_of_val(&function).as_ptr()));
        let error = Arc::new(OnceLock::new());
        let panic_slot = Arc::clone(&error);
        let runtime = tokio::runtime::Handle::try_current().ok();
        let in_runtime = move || {
            let _entered = runtime.as_ref().map(tokio::runtime::Handle::enter);
            function();
        };
        let function: HostFn = Box::new(move || {
            if let Err(message) = catch_panic(in_runtime) {
                panic_slot.get_or_init(|| Error::HostPanic { message });
            }
        });

        let state = self.state();
        let mut submission = Submission::begin(state)?;
        submission.label(label);
        if let Some(host) = state.queue.host_functions() {
            submission.queue(|_| {
                host.run_on_host(function);
                Ok(())
            })?;
        } else {
            let (before, hold) = match submission.hold_behind() {
                Ok(held) => held,
                Err(error) => {
                    // End the submission first, since dropping `function` may submit work.
                    drop(submission);
                    return Err(error);
                }
            };
            before.then(move |outcome| {
                offload::USER.spawn(move || {
                    let _hold = hold;
                    if outcome.is_ok() { function() } else { drop(function) }
                });
            });
        }
        let place = submission.finish();
        Ok(Completion::fallible(place, self.wait_mode(), error))
    }

    /// Drops `value` on a helper thread once the work queued so far has succeeded or failed. Use
    /// this for a semaphore's permit, for example, or for memory that the crate does not track.
    ///
    /// # Errors
    ///
    /// Fails if the end of the work cannot be marked. `value` is then still kept until this crate's
    /// own submissions have ended, but not until other libraries' work has.
    pub fn keep_alive(&self, value: impl Send + 'static) -> Result<()> {
        let state = self.state();
        let end = crate::capture::refuse("capture `keep_alive`").and_then(|()| submit::end(state));
        let place = end.clone().unwrap_or_else(|_| state.last());
        place.after(|| offload::DESTRUCTORS.spawn(|| drop(value)));
        end.map(drop)
    }
}

impl IntoFuture for Stream {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.completed()
    }
}

impl IntoFuture for &Stream {
    type Output = Result<()>;
    type IntoFuture = Completion;

    fn into_future(self) -> Completion {
        self.completed()
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.state(), other.state())
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.state().id.hash(state);
    }
}

impl fmt::Display for Stream {
    /// The device and the stream's name or number, as in `cuda:0/upload`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.state().title)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({self})")
    }
}
