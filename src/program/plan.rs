//! A program as a list of launches, which is the same for every target.

use rustc_hash::FxHashMap;

use super::fusion;
use super::ir::{Argument, Ir, Node, NodeSource};
use crate::backend::fused::{self, FusedLoop, Origin, Step};
use crate::backend::{ElementType, LaunchConfig, Scalar, assign_branches};

/// The most streams that one run uses.
const WIDTH: usize = 4;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Code {
    Fused(FusedLoop),
    /// The user's kernel of the call at this index in `Ir::calls`.
    Call(usize),
}

/// Where a value lives between launches.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Slot {
    Port(usize),
    Temporary(usize),
}

pub(super) enum Action {
    /// Zeroes an output of a user's kernel, so that elements that the kernel does not write hold no
    /// stale data. The stage's only argument is that output.
    Zero,
    /// Launches the code at this index in `Plan::codes`.
    Launch(usize, LaunchConfig),
}

pub(super) struct Stage {
    pub(super) action: Action,
    pub(super) args: Vec<Argument<Slot>>,
    /// Whether the stage may read what it writes, as a user's kernel may.
    pub(super) updates: bool,
    /// The earlier stages whose results this stage uses. The list is used only to choose the
    /// stage's branch.
    after: Vec<usize>,
    /// The stage's stream in a parallel run. Branch 0 is the caller's stream.
    pub(super) branch: usize,
    /// The temporaries that this stage is the first to use.
    pub(super) allocates: Vec<usize>,
    /// The temporaries that this stage is the last to use.
    pub(super) frees: Vec<usize>,
}

pub(super) struct Temporary {
    pub(super) element: ElementType,
    pub(super) len: usize,
    /// The stages that use the temporary, in order.
    users: Vec<usize>,
}

impl Temporary {
    /// The size of the temporary's allocation. An empty temporary gets one byte, so that a graph
    /// can move it like any other temporary.
    pub(super) fn bytes(&self) -> usize {
        self.len.saturating_mul(self.element.size()).max(1)
    }
}

#[derive(Default)]
pub(super) struct Plan {
    pub(super) codes: Vec<Code>,
    pub(super) stages: Vec<Stage>,
    pub(super) temporaries: Vec<Temporary>,
    /// The number of branches.
    pub(super) width: usize,
}

struct Planner<'a> {
    ir: &'a Ir,
    plan: Plan,
    /// Whether each node is needed outside its group.
    escapes: Vec<bool>,
    slots: FxHashMap<usize, Slot>,
    writers: FxHashMap<Slot, usize>,
    codes: FxHashMap<Code, usize>,
}

impl Plan {
    pub(super) fn new(ir: &Ir) -> Self {
        let groups = fusion::groups(ir);
        let mut escapes: Vec<_> = ir.nodes.iter().map(|node| node.output.is_some()).collect();
        for group in &groups {
            let needs = group.iter().flat_map(|&node| ir.needs(node));
            needs.filter(|n| group.binary_search(n).is_err()).for_each(|n| escapes[n] = true);
        }
        let mut planner = Planner {
            ir,
            plan: Plan::default(),
            escapes,
            slots: FxHashMap::default(),
            writers: FxHashMap::default(),
            codes: FxHashMap::default(),
        };
        for group in &groups {
            match ir.nodes[group[0]].source {
                NodeSource::Call(call) => planner.add_call(call),
                _ => planner.add_fused(group),
            }
        }
        let mut plan = planner.plan;
        plan.spread();
        plan.find_lifetimes();
        plan
    }

    /// Assigns each stage to a branch, for parallel runs.
    fn spread(&mut self) {
        let branches = assign_branches(self.stages.iter().map(|stage| &stage.after[..]), WIDTH);
        self.width = branches.iter().max().map_or(1, |last| last + 1);
        self.stages.iter_mut().zip(branches).for_each(|(stage, branch)| stage.branch = branch);
    }

    /// Notes the first and the last stage that uses each temporary.
    fn find_lifetimes(&mut self) {
        for (index, Temporary { users, .. }) in self.temporaries.iter().enumerate() {
            self.stages[users[0]].allocates.push(index);
            self.stages[users[users.len() - 1]].frees.push(index);
        }
    }
}

impl Planner<'_> {
    fn slot(&mut self, node: usize) -> Slot {
        let Node { source, element, len, output } = self.ir.nodes[node];
        if let (NodeSource::Input(port), _) | (_, Some(port)) = (source, output) {
            return Slot::Port(port);
        }
        *self.slots.entry(node).or_insert_with(|| {
            self.plan.temporaries.push(Temporary { element, len, users: Vec::new() });
            Slot::Temporary(self.plan.temporaries.len() - 1)
        })
    }

    fn add(&mut self, action: Action, args: Vec<Argument<Slot>>) {
        let index = self.plan.stages.len();
        let mut after = Vec::new();
        for arg in &args {
            let (Argument::Read(slot) | Argument::Write(slot)) = *arg else { continue };
            after.extend(self.writers.get(&slot));
            if let Argument::Write(_) = arg {
                self.writers.insert(slot, index);
            }
            if let Slot::Temporary(temporary) = slot {
                self.plan.temporaries[temporary].users.push(index);
            }
        }
        let is_call = |code: usize| matches!(self.plan.codes[code], Code::Call(_));
        let updates = matches!(action, Action::Launch(code, _) if is_call(code));
        self.plan.stages.push(Stage {
            action,
            args,
            updates,
            after,
            branch: 0,
            allocates: Vec::new(),
            frees: Vec::new(),
        });
    }

    fn add_launch(&mut self, code: Code, config: LaunchConfig, args: Vec<Argument<Slot>>) {
        let code = *self.codes.entry(code).or_insert_with_key(|code| {
            self.plan.codes.push(code.clone());
            self.plan.codes.len() - 1
        });
        self.add(Action::Launch(code, config), args);
    }

    fn add_call(&mut self, index: usize) {
        let call = &self.ir.calls[index];
        let args = call.args.iter().map(|&arg| match arg {
            Argument::Read(node) => Argument::Read(self.slot(node)),
            Argument::Write(node) => {
                let write = Argument::Write(self.slot(node));
                self.add(Action::Zero, vec![write]);
                write
            }
            Argument::Parameter(port) => Argument::Parameter(port),
            Argument::Constant(value) => Argument::Constant(value),
            Argument::Null => Argument::Null,
        });
        let args = args.collect();
        self.add_launch(Code::Call(index), call.config, args);
    }

    fn add_fused(&mut self, group: &[usize]) {
        let ir = self.ir;
        let len = self.ir.span(group[0]);
        let mut steps = Vec::new();
        let mut args = Vec::new();
        let mut step_of = FxHashMap::default();
        let mut pass = |arg| {
            args.push(arg);
            args.len() - 1
        };
        for &node in group {
            let Node { source: NodeSource::Operation(operation), element, .. } = ir.nodes[node]
            else {
                unreachable!("only operations are fused");
            };
            let origin = Origin::Operation(operation.renumber(|operand| {
                *step_of.entry(operand).or_insert_with(|| {
                    let source = ir.nodes[operand];
                    let read = if source.len == len { Origin::Load } else { Origin::Broadcast };
                    let origin = match source.source {
                        NodeSource::Constant(value) => Origin::Constant(value),
                        NodeSource::Parameter(port) => {
                            Origin::Parameter(pass(Argument::Parameter(port)))
                        }
                        _ => read(pass(Argument::Read(self.slot(operand)))),
                    };
                    steps.push(Step { origin, element: source.element, store: None });
                    steps.len() - 1
                })
            }));
            let store = self.escapes[node].then(|| pass(Argument::Write(self.slot(node))));
            step_of.insert(node, steps.len());
            steps.push(Step { origin, element, store });
        }
        pass(Argument::Constant(Scalar::new(len as u64)));

        let config = if steps.iter().any(Step::is_sum) {
            LaunchConfig::new([fused::blocks(len) as u32, 1, 1], [FusedLoop::BLOCK, 1, 1])
        } else {
            // The grid is capped, and the kernel strides over the remaining elements.
            LaunchConfig::for_len(len.div_ceil(FusedLoop::PACK).min(1 << 28))
        };
        self.add_launch(Code::Fused(FusedLoop { steps }), config, args);
    }
}
