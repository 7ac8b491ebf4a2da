//! `Compiler::run` waits for room in a queue, where a plain launch would block its thread.

use std::cell::Cell;
use std::pin::pin;

use gpu_futures::Buffer;
use gpu_futures::program::{Bindings, Compiler, Program, Scheduler};
use gpu_futures::testing::Gate;

use crate::stand_in;
use crate::support::*;

/// Each branch has one launch for each of its `depth` sums.
fn two_chains(depth: usize) -> Program {
    let builder = Program::builder();
    for (input, output) in [("a", "c"), ("b", "d")] {
        let chain = (0..depth).fold(builder.input::<i32>(input, 1), |x, _| (x + 1).sum());
        builder.output(output, chain);
    }
    builder.build().unwrap()
}

#[test]
fn neither_many_runs_nor_a_long_one_fill_a_queue() {
    use Scheduler::*;
    // Short runs repeat while the stream is held. A long one is more than a queue holds.
    let cases = [(Sequential, 1), (Replay, 1), (Sequential, 520), (Parallel, 1030)];
    stand_in::run_each(&cases, async |(scheduler, depth)| {
        let (compiler, [stream]) = (Compiler::new(), streams());
        let key = compiler.register(&two_chains(depth));
        compiler.load(key, &gpu()).await.unwrap();
        let _guard = stream.enter();
        let [a, mut c, mut d] = [(); 3].map(|()| Buffer::full(1, 5).unwrap());
        let (gate, is_held) = (Gate::hold(&stream).unwrap(), Cell::new(true));
        let all = async {
            let mut bindings = Bindings::new();
            bindings.input("a", &a).input("b", &a).output("c", &mut c).output("d", &mut d);
            while is_held.get() {
                compiler.run(key, scheduler, &mut bindings).await.unwrap();
            }
        };
        {
            // A launch into the full queue would block this thread until the gate opens.
            let mut all = pin!(tokio::task::unconstrained(all));
            assert!(poll_once(&mut all).is_pending());
            gate.open();
            is_held.set(false);
            all.await;
        }
        for sum in [c, d] {
            assert_eq!(sum.to_vec().await.unwrap(), [5 + depth as i32]);
        }
    });
}

#[test]
fn short_parallel_runs_fill_no_fork_s_queue() {
    stand_in::run(async {
        // The caller's stream gets one launch of each run, and its fork gets 60.
        let builder = Program::builder();
        let start = builder.input::<i32>("a", 1).sum();
        builder.output("c", start + 1);
        builder.output("d", (0..60).fold(builder.input::<i32>("b", 1), |x, _| (x + 1).sum()));
        let compiler = Compiler::new();
        let key = compiler.register(&builder.build().unwrap());
        compiler.load(key, &gpu()).await.unwrap();
        let [stream] = streams();
        let _guard = stream.enter();
        let [a, mut c, mut d] = [(); 3].map(|()| Buffer::full(1, 5).unwrap());
        let gate = Gate::hold(&stream).unwrap();
        let runs = async {
            let mut bindings = Bindings::new();
            bindings.input("a", &a).input("b", &a).output("c", &mut c).output("d", &mut d);
            for _ in 0..40 {
                compiler.run(key, Scheduler::Parallel, &mut bindings).await.unwrap();
            }
        };
        {
            // A launch into the full queue would block this thread until the gate opens.
            let mut runs = pin!(tokio::task::unconstrained(runs));
            assert!(poll_once(&mut runs).is_pending());
            gate.open();
            runs.await;
        }
        assert_eq!((c.to_vec().await.unwrap(), d.to_vec().await.unwrap()), (vec![6], vec![65]));
    });
}
