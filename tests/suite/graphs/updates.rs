//! Changing a graph's scalars and buffers.

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::testing::Gate;
use gpu_futures::{
    ArgumentList, Buffer, Error, Kernel, LaunchConfig, Parameter, PinnedBuffer, Reads, Result,
};

use super::{LEN, add, value, zeros};
use crate::support::{Rig, can_multiply, cpu_stream};

fn add_parameter(
    kernel: &Kernel,
    from: &Buffer<i32>,
    to: &mut Buffer<i32>,
    amount: &Parameter<i32>,
) -> Result<()> {
    let mut args = ArgumentList::new();
    args.push(from).push(to).push(amount).push(LEN as u32);
    // SAFETY: both buffers have `LEN` elements.
    unsafe { kernel.launch(LaunchConfig::for_len(LEN), args) }.map(drop)
}

#[tokio::test]
async fn queued_launches_keep_the_values_that_they_had() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, stream, [mut a, mut b, mut c]) = (rig.add_kernel().await, rig.stream(), zeros());
    let (amount, factor) = (Parameter::new(1), Parameter::new(1));
    let graph = stream.capture(|| {
        add_parameter(&kernel, &a, &mut b, &amount)?;
        factor.scale(&mut a, &b)?;
        amount.fill(&mut c).map(drop)
    })?;
    let (_guard, gate, mut expected) = (stream.enter(), Gate::hold(&stream)?, 0);
    graph.launch()?;
    expected += 1;
    for round in 2..8 {
        graph.set(&amount, round)?;
        graph.clone().set(&factor, round % 3 + 1)?;
        graph.launch()?;
        expected = (expected + round) * (round % 3 + 1);
    }
    graph.set(&amount, -1)?;
    gate.open();
    assert_eq!((value(&a).await, value(&c).await), (expected, 7));

    // Outside a graph it is the value that it was made with.
    add_parameter(&kernel, &c, &mut b, &amount)?;
    assert_eq!(value(&b).await, 8);
    Ok(())
}

#[tokio::test]
async fn each_graph_has_its_own_value() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, stream, [mut a, mut b]) = (rig.add_kernel().await, rig.stream(), zeros());
    let amount = Parameter::new(1);
    let step = stream.capture(|| {
        add_parameter(&kernel, &a, &mut b, &amount)?;
        a.copy_from(&b).map(drop)
    })?;
    step.set(&amount, 10)?;
    let twice = stream.capture(|| b.fill(0).and(step.launch()).and(step.launch()).map(drop))?;
    twice.launch()?;
    twice.set(&amount, 100)?;
    twice.launch().and(step.launch())?;
    assert_eq!(value(&a).await, 230);
    Ok(())
}

#[tokio::test]
async fn updates_and_launches_from_several_threads_are_whole() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [mut a, mut b]) = (rig.add_kernel().await, zeros());
    let (amount, [mut taken, mut negated]) = (Parameter::new(0), zeros());
    // The same amount is added and taken away, and then 1 is added.
    let graph = rig.stream().capture(|| {
        add_parameter(&kernel, &a, &mut b, &amount)?;
        amount.fill(&mut taken).and(ops::scale(&mut negated, &taken, -1))?;
        ops::add(&mut taken, &b, &negated).and(add(&kernel, &taken, &mut a, 1)).map(drop)
    })?;
    std::thread::scope(|scope| {
        for stream in rig.streams::<3>() {
            let step = |round| graph.set(&amount, round).and(graph.launch().map(drop));
            scope.spawn(move || stream.in_scope(|| (0..20).try_for_each(step)).unwrap());
        }
    });
    assert_eq!(value(&a).await, 60);
    Ok(())
}

#[tokio::test]
async fn a_rebound_buffer_is_ordered_and_the_old_one_is_let_go() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [stream, other]) = (rig.add_kernel().await, rig.streams());
    let [mut first, mut second, mut early, mut late] = zeros();
    let (mut down, mut down_later) =
        (PinnedBuffer::zeros(2).await?, PinnedBuffer::<i32>::zeros(2).await?);
    first.fill(10)?;
    let graph = stream.capture(|| {
        add(&kernel, &first, &mut early, 1)?;
        early.view_mut(7..8)?.fill(0)?;
        down.copy_from(&early.view(6..8)?).map(drop)
    })?;
    let gates = [Gate::hold(&stream)?, Gate::hold(&other)?];
    stream.in_scope(|| graph.launch())?;
    other.in_scope(|| second.fill(20))?;
    graph.rebind(&first, &second)?;
    graph.rebind(&early, &mut late)?;
    graph.rebind(&down, &mut down_later)?;
    let later = stream.in_scope(|| graph.launch())?;
    assert_eq!(first.into_chunks(LEN)?.len(), 1);
    let [first_gate, second_gate] = gates;
    first_gate.open();
    assert_eq!(*down.read().await?, [11, 0]);
    assert!(!later.query()?);
    second_gate.open();
    assert_eq!(*down_later.read().await?, [21, 0]);
    Ok(())
}

#[tokio::test]
async fn values_and_rebound_buffers_of_the_same_nodes_change_in_any_order() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, stream) = (rig.add_kernel().await, rig.stream());
    let [mut middle, mut out, mut total, mut next] = zeros();
    let inputs = [Buffer::full(LEN, 1000)?, Buffer::full(LEN, 2000)?];
    let amounts = [Parameter::new(1), Parameter::new(2)];
    let graph = stream.capture(|| {
        add_parameter(&kernel, &inputs[0], &mut middle, &amounts[0])?;
        add_parameter(&kernel, &middle, &mut out, &amounts[1])?;
        ops::add(&mut next, &total, &out)?;
        add_parameter(&kernel, &next, &mut total, &amounts[0])
    })?;
    let (_guard, gate) = (stream.enter(), Gate::hold(&stream)?);
    let (mut input, mut values, mut expected) = (0, [1, 2], 0);
    for (round, change) in (10..).zip([2, 0, 2, 1, 1, 2, 2, 0, 1, 2]) {
        if let Some(amount) = amounts.get(change) {
            graph.set(amount, round)?;
            values[change] = round;
        } else {
            graph.rebind(&inputs[input], &inputs[1 - input])?;
            input = 1 - input;
        }
        graph.launch()?;
        expected += [1000, 2000][input] + 2 * values[0] + values[1];
    }
    gate.open();
    assert_eq!(value(&total).await, expected);
    Ok(())
}

#[tokio::test]
async fn a_product_s_operands_are_rebound() -> Result<()> {
    let rig = Rig::new().await;
    if !can_multiply(&rig).await {
        return Ok(());
    }
    let [left, other, right] = [1.0f32, 2.0, 3.0].map(|value| Buffer::full(64, value).unwrap());
    let (mut to, shape) = (Buffer::zeros(64)?, MatMulShape { rows: 8, inner: 8, columns: 8 });
    let graph = rig.stream().capture(|| ops::matmul(&mut to, &left, &right, shape).map(drop))?;
    for (old, new, expected) in [(&left, &other, 48.0), (&other, &left, 24.0), (&left, &left, 24.0)]
    {
        graph.rebind(old, new)?;
        graph.launch()?;
        assert_eq!(to.to_vec().await?, [expected; 64]);
    }
    Ok(())
}

#[tokio::test]
async fn a_wrong_update_names_its_cause_and_changes_nothing() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [mut input, mut out, spare]) = (rig.add_kernel().await, zeros());
    input.fill(4)?;
    let graph = rig.stream().capture(|| add(&kernel, &input, &mut out, 1).map(drop))?;
    let says = |result: Result<()>, cause: &str| {
        assert!(
            matches!(&result, Err(Error::Invalid { reason, .. }) if reason.contains(cause)),
            "{result:?}"
        );
    };
    says(graph.set(&Parameter::new(1), 2), "no work of this graph");
    says(graph.rebind(&input, &Buffer::<f32>::zeros(LEN)?), "of f32, but must be a buffer of i32");
    says(graph.rebind(&input, &PinnedBuffer::<i32>::zeros(LEN).await?), "is a pinned buffer");
    says(graph.rebind(&input, Buffer::<i32>::zeros(LEN + 1)?.view(1..)?), "whole buffers");
    says(graph.rebind(&input, 3), "`&` or `&mut` of a buffer");
    says(graph.rebind(&spare, &input), "does not use the old one");
    says(graph.rebind(&input, &out), "uses the new one already");
    says(graph.rebind(&out, &spare), "as `&mut`");
    let short = graph.rebind(&input, &Buffer::<i32>::zeros(LEN - 1)?);
    assert!(matches!(short, Err(Error::LengthMismatch { expected: LEN, .. })), "{short:?}");
    let elsewhere = graph.rebind(&input, &cpu_stream(5).in_scope(|| Buffer::<i32>::zeros(LEN))?);
    assert!(matches!(elsewhere, Err(Error::DeviceMismatch { .. })), "{elsewhere:?}");
    let parts = Buffer::<i32>::zeros(2 * LEN + 1)?.into_chunks(LEN + 1)?;
    assert!(matches!(graph.rebind(&input, &parts[1]), Err(Error::Misaligned { align: 16, .. })));
    graph.launch()?;
    assert_eq!(value(&out).await, 5);

    let cpu = cpu_stream(5);
    let reader =
        Kernel::builder("reader").cpu(|_: Reads<Vec<&[i32]>>| ()).load(cpu.device()).await?;
    let [declared, other] = cpu.in_scope(zeros);
    // SAFETY: the kernel has only a CPU body.
    let read = || unsafe { reader.launch(LaunchConfig::for_len(1), (Reads([&declared]),)) };
    says(cpu.capture(|| read().map(drop))?.rebind(&declared, &other), "the old one's address");
    Ok(())
}
