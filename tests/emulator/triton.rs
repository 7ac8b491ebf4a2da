//! The PTX that Triton emits gives the results of plain Rust, and no fault.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use gpu_futures::{Buffer, Element, LaunchConfig, Module, Result, bf16, f16};
use serde_json::Value;

use crate::support::{assert_near, emulator, enter, random, run, shape, times_transposed};

const TRITON: &str = "triton==3.9.0";
const SIDE: usize = 64;
/// Triton gives each kernel two more pointers, to scratch memory that these kernels do not use.
const UNUSED: u64 = 0;

static KERNELS: LazyLock<Value> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(TRITON);
    if !folder.is_dir() {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--no-deps", TRITON, "--target"]).arg(&folder);
        assert!(pip.status().unwrap().success());
    }
    let mut python = Command::new("python3");
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/triton_kernels.py"));
    python.env("PYTHONPATH", &folder).env("TRITON_CACHE_DIR", folder.join("cache"));
    serde_json::from_slice(&python.stderr(Stdio::inherit()).output().unwrap().stdout).unwrap()
});

/// Loads a kernel whose PTX must have the instruction `uses`.
async fn load(name: &str, uses: &str, blocks: u32) -> Result<(Module, LaunchConfig)> {
    let (ptx, shared) =
        (KERNELS[name]["ptx"].as_str().unwrap(), KERNELS[name]["shared"].as_u64().unwrap());
    assert!(ptx.contains(uses), "{name} has no {uses}");
    Ok((
        Module::builder().ptx(ptx).load(&emulator()).await?,
        shape(blocks, 128).shared_bytes(shared as u32),
    ))
}

async fn product<T: Element>(ty: &str, uses: &str, narrow: fn(f32) -> T) -> Result<()> {
    let (module, config) = load(&format!("product of {ty}"), uses, 2).await?;
    let inner = 4 * SIDE;
    let [a, b] = [2, 1]
        .map(|tiles| Vec::from_iter(random(tiles * SIDE * inner).iter().map(|it| it.round())));
    let upload = |values: &[f32]| Buffer::from_vec(values.iter().copied().map(narrow).collect());
    let mut out = Buffer::<f32>::zeros(2 * SIDE * SIDE)?;
    let (left, right) = (upload(&a).await?, upload(&b).await?);
    let kernel = module.kernel("product")?;
    // SAFETY: the emulator checks all that a launch promises.
    unsafe { kernel.launch(config, (&left, &right, &mut out, inner as i32, UNUSED, UNUSED)) }?
        .await?;
    assert!(out.to_vec().await? == times_transposed(&a, &b, inner), "{ty}");
    Ok(())
}

#[tokio::test]
#[ignore = "it downloads Triton"]
async fn matrix_products() -> Result<()> {
    let _guard = enter(&emulator());
    product("fp16", "m16n8k16.row.col.f32.f16", f16::from_f32).await?;
    product("bf16", "m16n8k16.row.col.f32.bf16", bf16::from_f32).await?;
    product("fp32", "m16n8k8.row.col.f32.tf32", |it| it).await?;
    product("i8", "m16n8k32.row.col.satfinite.s32.s8", |it| it as i8).await?;
    product("fp8e5", "m16n8k32.row.col.f32.e5m2", |it| f16::from_f32(it).to_be_bytes()[0]).await
}

fn softmax(row: &[f32]) -> Vec<f32> {
    let total: f32 = row.iter().map(|it| it.exp()).sum();
    row.iter().map(|it| it.exp() / total).collect()
}

#[tokio::test]
#[ignore = "it downloads Triton"]
async fn softmax_and_column_sums() -> Result<()> {
    let (_guard, values) = (enter(&emulator()), random(SIDE * SIDE));
    let (x, mut out) = (Buffer::from_slice(&values).await?, Buffer::<f32>::zeros(3 * 400)?);
    let (module, config) = load("softmax", "createpolicy", 3).await?;
    run!(module, "softmax", config, &x, &mut out, 400, UNUSED, UNUSED)?;
    assert_near(
        &out.to_vec().await?,
        &Vec::from_iter(values.chunks(400).take(3).flat_map(softmax)),
        1e-7,
    );

    let (module, config) = load("column_sums", "matrix", 1).await?;
    run!(module, "column_sums", config, &x, &mut out, UNUSED, UNUSED)?;
    let sums = (0..SIDE).map(|column| values[column..].iter().step_by(SIDE).sum());
    assert_near(&out.view(..SIDE)?.to_vec().await?, &Vec::from_iter(sums), 1e-4);
    Ok(())
}

#[tokio::test]
#[ignore = "it downloads Triton"]
async fn causal_attention() -> Result<()> {
    const LENGTH: usize = 3 * SIDE;
    let (_guard, (module, config)) = (enter(&emulator()), load("attention", "ldmatrix", 3).await?);
    let halves = Vec::from_iter(random(3 * LENGTH * SIDE).into_iter().map(f16::from_f32));
    let inputs = Buffer::from_slice(&halves).await?.into_chunks(LENGTH * SIDE)?;
    let mut out = Buffer::<f32>::zeros(LENGTH * SIDE)?;
    run!(
        module,
        "attention",
        config,
        &inputs[0],
        &inputs[1],
        &inputs[2],
        &mut out,
        LENGTH as i32,
        UNUSED,
        UNUSED
    )?;

    let values = Vec::from_iter(halves.into_iter().map(f32::from));
    let [q, k, v] = [0, 1, 2].map(|it| &values[it * LENGTH * SIDE..][..LENGTH * SIDE]);
    let attend = |(row, query): (usize, &[f32])| {
        let scores = times_transposed(query, &k[..(row + 1) * SIDE], SIDE);
        let weights = softmax(&Vec::from_iter(scores.iter().map(|it| it / 8.0)));
        (0..SIDE)
            .map(move |column| weights.iter().zip(v.chunks(SIDE)).map(|(w, v)| w * v[column]).sum())
    };
    assert_near(
        &out.to_vec().await?,
        &Vec::from_iter(q.chunks(SIDE).enumerate().flat_map(attend)),
        2e-3,
    );
    Ok(())
}
