//! `Compiler::run` waits for room in a queue, where a plain launch would block its thread.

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
    let cases =
        [(Sequential, 1, 1500), (Replay, 1, 1500), (Sequential, 1100, 1), (Parallel, 1100, 1)];
    stand_in::run_each(&cases, async |(scheduler, depth, runs)| {
        let (compiler, [stream]) = (Compiler::new(), streams());
        let key = compiler.register(&two_chains(depth));
        compiler.load(key, &gpu()).await.unwrap();
        let _guard = stream.enter();
        let [a, mut c, mut d] = [(); 3].map(|()| Buffer::full(1, 5).unwrap());
        let gate = Gate::hold(&stream).unwrap();
        let all = async {
            let mut bindings = Bindings::new();
            bindings.input("a", &a).input("b", &a).output("c", &mut c).output("d", &mut d);
            for _ in 0..runs {
                compiler.run(key, scheduler, &mut bindings).await.unwrap();
            }
        };
        {
            // A launch into the full queue would block this thread until the gate opens.
            let mut all = pin!(tokio::task::unconstrained(all));
            assert!(poll_once(&mut all).is_pending());
            gate.open();
            all.await;
        }
        for sum in [c, d] {
            assert_eq!(sum.to_vec().await.unwrap(), [5 + depth as i32]);
        }
    });
}
