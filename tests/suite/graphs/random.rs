//! Fresh random numbers at each launch.

use gpu_futures::{Buffer, DeviceGenerator, Error, Generator, Result, bf16};

use crate::support::{Rig, cpu_stream};

#[tokio::test]
async fn replays_draw_what_eager_fills_would() -> Result<()> {
    let rig = Rig::new().await;
    // More than one CUDA block, and no whole number of Philox blocks.
    let len = rig.size(400_000) + 3;
    let buffers = || Ok::<_, Error>((Buffer::zeros(len)?, Buffer::zeros(7)?, Buffer::zeros(9)?));
    let (mut replayed, mut eager, mut empty) = (buffers()?, buffers()?, Buffer::<u8>::zeros(0)?);
    macro_rules! draw {
        ($generator:ident, $to:ident) => {{
            $generator.uniform(&mut $to.0, -1.0f32..1.0)?;
            $generator.integers(&mut empty, ..)?;
            $generator.integers(&mut $to.1, -5i64..=5)?;
            $generator.normal(&mut $to.2, bf16::ONE, bf16::ONE).map(drop)
        }};
    }
    let mut on_host = Generator::new(11);
    on_host.set_position(u64::MAX - 1000);
    let (start, mut on_device) = (on_host.clone(), DeviceGenerator::new(&on_host)?);
    let graph = rig.stream().capture(|| draw!(on_device, replayed))?;
    assert_eq!(on_device.to_generator().await?, start);

    for (round, stream) in rig.streams::<4>().iter().enumerate() {
        match round {
            2 => draw!(on_device, replayed)?,
            _ => stream.in_scope(|| graph.launch().map(drop))?,
        }
        draw!(on_host, eager)?;
        assert!(replayed.0.to_vec().await? == eager.0.to_vec().await?, "round {round}");
        assert_eq!(replayed.1.to_vec().await?, eager.1.to_vec().await?);
        assert_eq!(replayed.2.to_vec().await?, eager.2.to_vec().await?);
    }
    assert_eq!(on_device.to_generator().await?, on_host);

    on_host = Generator::new(12);
    on_device.set(&on_host)?;
    graph.launch()?;
    draw!(on_host, eager)?;
    assert_eq!(replayed.1.to_vec().await?, eager.1.to_vec().await?);
    Ok(())
}

#[tokio::test]
async fn a_generator_that_is_made_in_a_capture_advances() -> Result<()> {
    let rig = Rig::new().await;
    let (mut on_device, mut on_host) = (Buffer::<u32>::zeros(4)?, Buffer::<u32>::zeros(4)?);
    let graph = rig.stream().capture(|| {
        DeviceGenerator::new(&Generator::new(3))?.integers(&mut on_device, ..)?;
        Generator::new(3).integers(&mut on_host, ..).map(drop)
    })?;
    let mut expected = Buffer::<u32>::zeros(8)?;
    Generator::new(3).integers(&mut expected, ..)?;
    for round in expected.to_vec().await?.chunks(4) {
        graph.launch()?;
        assert_eq!((&*on_device.to_vec().await?, &*on_host.to_vec().await?), (round, round));
    }
    Ok(())
}

#[tokio::test]
async fn a_captured_generator_shares_one_sequence_with_its_graphs() -> Result<()> {
    let rig = Rig::new().await;
    let (mut generator, mut expected) = (Generator::new(5), Buffer::<u32>::zeros(4 * 6)?);
    generator.clone().integers(&mut expected, ..)?;
    let (expected, stream) = (expected.to_vec().await?, rig.stream());
    let [mut drawn, mut first, mut other] = [(); 3].map(|()| Buffer::<u32>::zeros(4).unwrap());
    let once = stream.capture(|| generator.integers(&mut drawn, ..).map(drop))?;
    let twice = stream
        .capture(|| once.launch().and(first.copy_from(&drawn)).and(once.launch()).map(drop))?;
    assert_eq!(generator, Generator::new(5), "nothing has run");

    once.launch()?;
    let mut seen = drawn.to_vec().await?;
    generator.integers(&mut drawn, ..)?;
    seen.extend(drawn.to_vec().await?);
    twice.launch()?;
    seen.extend([first.to_vec().await?, drawn.to_vec().await?].concat());
    once.rebind(&drawn, &mut other)?;
    for _ in 0..2 {
        once.launch()?;
        seen.extend(other.to_vec().await?);
    }
    assert_eq!((&seen, generator.position()), (&expected, 6));

    let clone = generator.clone();
    generator.set_position(1);
    once.launch()?;
    assert_eq!((&*other.to_vec().await?, clone.position()), (&expected[4..8], 6));
    Ok(())
}

#[tokio::test]
async fn a_refused_fill_moves_nothing() -> Result<()> {
    let _rig = Rig::new().await;
    let (mut generator, mut here) = (DeviceGenerator::new(&Generator::new(1))?, Buffer::zeros(4)?);
    let mut elsewhere = cpu_stream(5).in_scope(|| Buffer::<f32>::zeros(4))?;
    assert!(matches!(generator.uniform(&mut here, 1.0f32..1.0), Err(Error::Invalid { .. })));
    let refused = generator.uniform(&mut elsewhere, 0.0..1.0);
    assert!(matches!(refused, Err(Error::DeviceMismatch { .. })));
    assert_eq!(generator.to_generator().await?, Generator::new(1));
    Ok(())
}
