//! Running a program as one graph.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::bindings::Bound;
use super::run::{Launches, Run};
use crate::backend::{Arg, Memory};
use crate::completion::{Completion, Place};
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::graph::Template;
use crate::stream::Stream;

/// The graphs of one executable. CUDA runs the launches of one graph in turn, whatever their streams.
/// So there is a graph for each stream that has a run pending, and one stream never waits for another.
pub(super) struct Replays {
    /// Each graph that no thread is launching, with the end of its latest launch.
    graphs: Mutex<Vec<(Template, Place)>>,
    /// Counts the captures, for [`CompilerStats`](super::CompilerStats).
    count: Arc<AtomicU64>,
}

impl Replays {
    pub(super) fn new(count: Arc<AtomicU64>) -> Self {
        Self { graphs: Mutex::default(), count }
    }

    /// Queues a run as one graph. `ports` must fit the program, and this thread must not be capturing.
    pub(super) fn launch(
        &self,
        launches: &Launches,
        stream: &Stream,
        ports: &[Bound<'_>],
    ) -> Result<Completion> {
        let values: SmallVec<[Arg; 8]> = ports.iter().map(|port| port.to_arg()).collect();
        let mut uses = SmallVec::<[Use<'_>; 8]>::new();
        for port in ports {
            if let Bound::Memory(_, used) = *port {
                uses.push(used);
            }
        }
        let mut graph = match self.take(stream) {
            Some(graph) => graph,
            None => self.capture(launches, stream, ports)?,
        };
        // SAFETY: a run is sound with any bindings that fit the program, each of which is a parameter
        // of the graph. `uses` are those of the bindings.
        let launched = unsafe { graph.launch(stream, &values, &uses) };
        self.graphs.lock().push((graph, stream.state().last()));
        launched
    }

    /// Removes a graph that `stream` can launch without waiting for another stream.
    fn take(&self, stream: &Stream) -> Option<Template> {
        let mut graphs = self.graphs.lock();
        // The stream's own graph is the most likely to need no update.
        let own = graphs.iter().position(|(_, end)| end.is_on(&stream.state().timeline));
        let index = own.or_else(|| graphs.iter().position(|(_, end)| end.has_passed()))?;
        Some(graphs.swap_remove(index).0)
    }

    fn capture(
        &self,
        launches: &Launches,
        stream: &Stream,
        ports: &[Bound<'_>],
    ) -> Result<Template> {
        // The capture tracks an empty allocation for each port. The graph's edges then hold for any
        // later bindings, and the buffers of this run do not come to belong to a graph.
        let device = stream.device();
        let placeholder = |_| Allocation::for_order(device, Memory::new(0, ()));
        let placeholders = Vec::from_iter(ports.iter().map(placeholder));
        let tracked = ports.iter().zip(&placeholders).map(|(&port, placeholder)| match port {
            Bound::Memory(region, _) => Bound::Memory(region, Use::overwrite(placeholder)),
            scalar => scalar,
        });
        let tracked = Vec::from_iter(tracked);

        // Other libraries may be using the caller's stream, and a capture of it would refuse their work.
        let private = Stream::new(device)?;
        let graph = private.capture(|| {
            let run = Run::start(launches, &private, &tracked, true)?;
            run.with_ports_as_parameters().finish().map(drop)
        })?;
        self.count.fetch_add(1, Relaxed);
        Ok(Template::new(&graph, ports.iter().map(|port| port.to_arg()).collect()))
    }
}
