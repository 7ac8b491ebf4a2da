//! Running a program as one graph.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::bindings::{Binding, Bound};
use super::run::{Launches, Run};
use crate::backend::{Arg, Memory};
use crate::completion::{Completion, Place};
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::graph::Template;
use crate::stream::Stream;

/// The graphs of one executable. CUDA runs the launches of one graph one at a time, even on
/// different streams. So each stream that has a run pending gets a graph of its own, and no stream
/// waits for another stream's run.
pub(super) struct Replays {
    /// The graphs that no thread is launching, each with the place at which its latest launch ends.
    graphs: Mutex<Vec<(Template, Place)>>,
    /// Counts the captures, for [`CompilerStats`](super::CompilerStats).
    count: Arc<AtomicU64>,
}

impl Replays {
    pub(super) fn new(count: Arc<AtomicU64>) -> Self {
        Self { graphs: Mutex::default(), count }
    }

    /// Queues a run as one graph. `ports` must have been checked against the program by
    /// `Bindings::resolve`, and this thread must not be capturing.
    pub(super) fn launch(
        &self,
        launches: &Launches,
        stream: &Stream,
        ports: &[Binding<'_>],
    ) -> Result<Completion> {
        let values: SmallVec<[Arg; 8]> = ports.iter().map(|(_, port)| port.to_arg()).collect();
        let mut graph = match self.take(stream) {
            Some(graph) => graph,
            None => self.capture(launches, stream, ports)?,
        };
        let mut uses = SmallVec::<[Use<'_>; 8]>::new();
        for (id, (_, port)) in ports.iter().enumerate() {
            // An input that no launch reads must not pass its fault on to the run.
            if let Bound::Memory(_, used) = *port
                && graph.uses_parameter(id)
            {
                uses.push(used);
            }
        }
        // SAFETY: a run is sound with any bindings that match the program, and every binding is a
        // parameter of the graph. `uses` cover the memory of the bindings.
        let launched = unsafe { graph.launch(stream, &values, &uses) };
        self.graphs.lock().push((graph, stream.state().last()));
        launched
    }

    /// Removes and returns a graph that `stream` can launch without waiting for another stream.
    fn take(&self, stream: &Stream) -> Option<Template> {
        let mut graphs = self.graphs.lock();
        // The graph that this stream launched last is the most likely to need no update.
        let own = graphs.iter().position(|(_, end)| end.is_on(&stream.state().timeline));
        let index = own.or_else(|| graphs.iter().position(|(_, end)| end.has_passed()))?;
        Some(graphs.swap_remove(index).0)
    }

    fn capture(
        &self,
        launches: &Launches,
        stream: &Stream,
        ports: &[Binding<'_>],
    ) -> Result<Template> {
        // The capture tracks an empty placeholder allocation for each port, instead of the bound
        // buffer. The graph's edges are then correct for any later bindings, and this run's buffers
        // are not marked as used by a graph.
        let device = stream.device();
        let placeholder = |_| Allocation::for_order(device, Memory::new(0, ()));
        let placeholders = Vec::from_iter(ports.iter().map(placeholder));
        let tracked =
            ports.iter().zip(&placeholders).map(|(&(name, port), placeholder)| match port {
                Bound::Memory(region, _) => {
                    (name, Bound::Memory(region, Use::overwrite(placeholder)))
                }
                scalar => (name, scalar),
            });
        let tracked = Vec::from_iter(tracked);

        // The capture uses a new stream. Other libraries may be using the caller's stream, and
        // their work would fail a capture of that stream.
        let private = Stream::new(device)?;
        let graph = private.capture(|| {
            let run = Run::start(launches, &private, &tracked, true)?;
            run.with_ports_as_parameters().finish().map(drop)
        })?;
        self.count.fetch_add(1, Relaxed);
        Ok(Template::new(&graph, ports.iter().map(|(_, port)| port.to_arg()).collect()))
    }
}
