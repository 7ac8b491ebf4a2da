//! Races and missing waits. Each kernel passes with enough synchronization, and faults with too little.

use gpu_futures::{Check, CheckLevel, Device, Error, LaunchConfig, Module, Result};

use crate::support::{Kernels, assert_fault, emulator, enter, run, shape, zeros};

static KERNELS: Kernels = Kernels::new(include_str!("races.cu"));

/// A kernel of `races.cu`, with its shape.
#[derive(Clone, Copy)]
struct Case(&'static Module, &'static str, LaunchConfig);

impl Case {
    /// Returns the first element of the output.
    async fn run(self, variant: i32) -> Result<i32> {
        let mut out = zeros(1 << 17);
        run!(self.0, self.1, self.2, &mut out, variant)?;
        Ok(out.view(..1)?.to_vec().await?[0])
    }

    async fn gives(self, variant: i32, first: i32) {
        assert_eq!(self.run(variant).await.unwrap(), first, "{}, variant {variant}", self.1);
    }

    async fn faults(self, variant: i32, parts: &[&str]) {
        assert_fault(self.run(variant).await.map(drop), parts);
    }
}

fn line(text: &str) -> String {
    KERNELS.line_of(text) + " "
}

#[tokio::test]
async fn blocks_and_warps_race_on_global_memory() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    let total = Case(module, "total_of_blocks", shape(4, 32));
    total.gives(0, 4).await;
    let race = "race on global memory: read of 4 bytes at offset 0 of argument 1";
    let earlier =
        format!("which block [0, 0, 0], thread [0, 0, 0] wrote at {}", line("out[0] += 1"));
    total.faults(1, &[race, &earlier, "in block [1, 0, 0]", "the check `races`"]).await;
    total.faults(2, &["atomic only within its block"]).await;

    let reverse = Case(module, "reverse_in_place", shape(1, 64));
    reverse.gives(0, 0).await;
    let earlier = format!("lane 31 of warp 0 read at {}", line("out[64 + TID] ="));
    reverse.faults(1, &[&earlier, &line("out[TID] = TID;"), "no barrier"]).await;
}

#[tokio::test]
async fn the_last_block_sees_only_what_a_fence_has_released() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    for blocks in [3, 2000] {
        let last = Case(module, "last_block", shape(blocks, 64));
        for variant in [0, 1] {
            last.gives(variant, 64 * blocks as i32).await;
        }
        // These have no fence, one for the block alone, and one that covers only the first thread.
        for variant in [2, 3, 4] {
            last.faults(
                variant,
                &["no `__threadfence`", &line("parts[blockIdx.x"), &line("is_last && i <")],
            )
            .await;
        }
    }
}

#[tokio::test]
async fn flags_and_locks_need_a_fence_on_each_side() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    let chain = Case(module, "chain", shape(40, 1));
    chain.gives(0, 280).await;
    chain.gives(1, 280).await;
    for variant in [2, 4] {
        chain
            .faults(
                variant,
                &[&line("*data = 7"), &line("else value = *data"), "has seen the flag"],
            )
            .await;
    }
    // A `volatile` read passes no cache, and so needs no fence before it.
    chain.gives(5, 280).await;
    // The fence before a block's read also releases the first block's write.
    chain.gives(3, 280).await;

    let flags = Case(module, "two_flags", shape(3, 1));
    flags.gives(0, 14).await;
    flags.faults(1, &["offset 8 of argument 1, which block [1, 0, 0]"]).await;

    let lock = Case(module, "unlocks", shape(50, 1));
    lock.gives(0, 50).await;
    lock.faults(1, &["no `__threadfence`", &line("*out = *out + 1")]).await;
}

#[tokio::test]
async fn lanes_race_unless_a_syncwarp_orders_them() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    let neighbours = Case(module, "neighbours", shape(1, 32));
    neighbours.gives(0, 1).await;
    neighbours.gives(1, 1).await;
    let read = line("= slots[TID ^");
    neighbours.faults(2, &["lane 1 of the same warp wrote", &read, "the check `warp-races`"]).await;
    neighbours.faults(3, &["lane 16 of the same warp wrote", "no `__syncwarp`"]).await;

    let hearsay = Case(module, "hearsay", shape(1, 3));
    hearsay.gives(0, 7).await;
    hearsay.faults(1, &["lane 0 of the same warp wrote", "thread [2, 0, 0]"]).await;

    let histogram = Case(module, "histogram", shape(1, 32));
    histogram.gives(0, 32).await;
    histogram.faults(1, &["write of 4 bytes", "of the same warp read", &line("% 4]++")]).await;
    histogram.faults(2, &["read of 4 bytes", "atomically changed"]).await;

    let shuffle = Case(module, "read_shuffle_write", shape(1, 32));
    shuffle.gives(0, 0).await;
    shuffle.faults(1, &["write of 4 bytes at offset 4", "of the same warp read"]).await;
}

#[tokio::test]
async fn only_accesses_to_the_same_bytes_with_different_values_race() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    let bytes = Case(module, "bytes_of_a_word", shape(1, 64));
    bytes.gives(0, 63 * 32).await;
    bytes.gives(1, 0).await;
    bytes.faults(2, &["read of 4 bytes at offset 4", &line("bytes[TID] = TID")]).await;

    let same = Case(module, "same_value", shape(300, 96));
    same.gives(0, 7 * 300 * 96).await;
    same.faults(1, &["race on global memory: write of 4 bytes at offset 4"]).await;

    let broadcast = Case(module, "broadcast", shape(1, 64));
    broadcast.gives(0, 0).await;
    broadcast.faults(1, &["`value`", "of warp 0 wrote", "thread [32, 0, 0]"]).await;
    Case(module, "broadcast", shape(1, 96)).faults(2, &["`value`"]).await;
}

#[tokio::test]
async fn an_old_value_may_be_tested_but_must_not_be_a_result() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    let largest = Case(module, "largest", shape(1, 64));
    largest.gives(0, 63).await;
    let stored = format!("the value is stored to global memory at {}", line("out[TID] = best"));
    largest.faults(1, &["atomically changed", &stored]).await;
    largest.faults(2, &["the value goes into an atomic operation"]).await;

    let reverse = Case(module, "reverse_through_volatile", shape(1, 64));
    reverse.gives(0, 63).await;
    reverse.faults(1, &["lane 31 of warp 0 read", "the check `races`"]).await;
    let shift = Case(module, "shift_through_volatile", shape(1, 64));
    shift.gives(0, 0).await;
    shift.faults(1, &["write of 4 bytes at offset 128", "lane 31 of warp 0 read"]).await;
}

#[tokio::test]
async fn only_lanes_with_the_same_mask_meet() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    Case(module, "nested_shuffles", shape(1, 32)).gives(0, 114).await;
}

#[tokio::test]
async fn the_memory_of_a_copy_is_out_of_use_until_its_wait() {
    let Some(module) = KERNELS.load().await else { return };
    let _guard = enter(&emulator());
    let stages = Case(module, "two_stages", shape(1, 64));
    stages.gives(0, 0).await;
    stages.gives(1, 0).await;
    let early = "missing wait: read of 4 bytes at offset 508 of shared variable `stages`";
    let lines = [line("int early ="), KERNELS.line_of("cp.async.ca")];
    stages.faults(2, &[early, "lane 31 of warp 1 started it", &lines[0], &lines[1]]).await;
    // A barrier before the wait does not tell other threads that the copy has finished.
    stages.faults(3, &["`stages`"]).await;
    stages
        .faults(4, &["missing wait: write", "the same thread started it", "`async-copies`"])
        .await;

    let store = Case(module, "bulk_store", shape(1, 1));
    store.gives(0, 7).await;
    store.faults(1, &["offset 20 of argument 1, which a copy may still be writing"]).await;
    store.faults(2, &["`staged`, which a copy may still be reading"]).await;

    let load = Case(module, "bulk_load", shape(1, 1));
    load.gives(0, 7).await;
    load.faults(1, &["offset 12 of shared variable `staged`, which a copy may still be writing"])
        .await;
}

#[tokio::test]
async fn each_check_has_a_level_of_its_own() -> Result<()> {
    let Some(_) = KERNELS.load().await else { return Ok(()) };
    let device = Device::open("emulator:2")?;
    let _guard = enter(&device);
    let module = Module::builder().cuda(include_str!("races.cu")).load(&device).await?;
    let module = &*Box::leak(Box::new(module));
    let reduction = Case(module, "reduce_through_volatile", shape(1, 32));
    let neighbours = Case(module, "neighbours", shape(1, 32));
    let total = Case(module, "total_of_blocks", shape(4, 32));
    let stages = Case(module, "two_stages", shape(1, 64));

    reduction.gives(1, 32).await;
    neighbours.gives(4, 1).await;
    device.set_check(Check::WarpSynchronous, CheckLevel::Deny)?;
    reduction.gives(0, 32).await;
    reduction.faults(1, &["of the same warp wrote", "the check `warp-synchronous`"]).await;
    neighbours.faults(4, &["the check `warp-synchronous`"]).await;

    device.set_check(Check::WarpRaces, CheckLevel::Allow)?;
    neighbours.gives(2, 1).await;
    total.faults(1, &["the check `races`"]).await;
    device.set_check(Check::Races, CheckLevel::Warn)?;
    total.gives(1, 4).await;
    stages.faults(2, &["the check `async-copies`"]).await;
    device.set_check(Check::AsyncCopies, CheckLevel::Allow)?;
    stages.gives(2, 0).await;

    let refused = Device::open("cpu")?.set_check(Check::Races, CheckLevel::Allow);
    assert!(matches!(refused, Err(Error::Unsupported { .. })));
    Ok(())
}

#[test]
fn a_check_is_parsed_from_its_name_in_any_spelling() {
    for &check in Check::ALL {
        assert_eq!(check.to_string().parse(), Ok(check));
        assert_eq!(format!(" {check:?}\r\n").parse(), Ok(check));
    }
    let error = "race".parse::<Check>().unwrap_err().to_string();
    assert!(
        error.starts_with("there is no check named \"race\". The checks are races, "),
        "{error}"
    );
}
